export interface Call {
  /** Counts the calls of one reply. */
  index: number;
  id: string;
  name: string;
}

/** A stretch of a reply. A call's text is its arguments as JSON, and only its first part `opens` it. */
export type Part =
  | { kind: "text" | "reasoning"; text: string; call?: undefined }
  | { kind: "call"; text: string; call: Call; opens: boolean };

export function continues(earlier: Part, part: Part): boolean {
  return earlier.kind === part.kind && earlier.call === part.call;
}

export function appendPart(parts: Part[], part: Part): void {
  const last = parts.at(-1);
  if (last && continues(last, part)) last.text += part.text;
  else parts.push(part);
}

export function textOf(parts: readonly Part[], kind: Part["kind"] = "text"): string {
  let text = "";
  for (const part of parts) if (part.kind === kind) text += part.text;
  return text;
}
