/** The JSON schemas of plain fields. */

export const FLAG = { type: "boolean" } as const;
export const TEXT = { type: "string" } as const;
export const OPTIONAL_FLAG = { type: ["boolean", "null"] } as const;
export const OPTIONAL_TEXT = { type: ["string", "null"] } as const;
export const OPTIONAL_OBJECT = { type: ["object", "null"] } as const;
