/** Finds out what a template accepts by trying it on small conversations. */

/** A message as a template reads it. */
export interface Turn {
  role: string;
  content: string | null;
  name?: string;
  reasoning?: string;
  reasoning_content?: string;
  tool_calls?: TurnCall[];
  tool_call_id?: string;
}

export interface TurnCall {
  id: string;
  type: "function";
  function: { name: string; arguments: unknown };
}

export interface CallStyle {
  /** Arguments must be JSON text rather than an object. */
  textArguments: boolean;
  /** Calls show only in a message whose content is null. */
  nullContent: boolean;
}

export interface Traits {
  system: boolean;
  /** A system message other than the first. */
  laterSystem: boolean;
  /** Two messages in a row from one side. */
  repeatedRoles: boolean;
  /** It tells the model which tools there are. */
  tools: boolean;
  /** Absent if it leaves out an assistant's calls. */
  calls?: CallStyle;
  parallelCalls: boolean;
}

const TOOL = {
  type: "function",
  function: {
    name: "PROBE_tool",
    description: "",
    parameters: { type: "object", properties: { key: { type: "string", description: "" } }, required: [] },
  },
};

const CALL_STYLES = [false, true].flatMap((textArguments) =>
  [false, true].map((nullContent) => ({ textArguments, nullContent })),
);

export function probeTraits(render: (messages: Turn[], tools: object[]) => string): Traits {
  /** Whether each PROBE_ word of the messages, and of `also`, reaches the prompt. */
  const shows = (messages: Turn[], also = ""): boolean => {
    try {
      const prompt = render(messages, [TOOL]);
      return (JSON.stringify([messages, also]).match(/PROBE_\w+/g) ?? []).every((word) => prompt.includes(word));
    } catch {
      return false;
    }
  };
  const say = (...roles: string[]): Turn[] => roles.map((role, index) => ({ role, content: `PROBE_${index}` }));
  // Nothing can be learnt about a template that fails on the plainest conversation, so it gets what it is sent.
  const opaque = !shows(say("user"));
  const calls = CALL_STYLES.find((style) => opaque || shows(toolRound(style, ["aaaaaaaaa"])));
  return {
    system: opaque || shows(say("system", "user")),
    laterSystem: opaque || shows(say("system", "user", "system", "user")),
    repeatedRoles: opaque || shows(say("user", "user")),
    tools: opaque || shows(say("user"), TOOL.function.name),
    calls,
    parallelCalls: opaque || calls === undefined || shows(toolRound(calls, ["aaaaaaaaa", "bbbbbbbbb"])),
  };
}

function toolRound({ textArguments, nullContent }: CallStyle, ids: string[]): Turn[] {
  const calls = ids.map((id): TurnCall => {
    const given = { key: `PROBE_${id}` };
    const spelled = textArguments ? JSON.stringify(given) : given;
    return { id, type: "function", function: { name: TOOL.function.name, arguments: spelled } };
  });
  return [
    { role: "user", content: "PROBE_question" },
    { role: "assistant", content: nullContent ? null : "", tool_calls: calls },
    ...ids.map((id) => ({ role: "tool", content: `PROBE_result_${id}`, tool_call_id: id })),
  ];
}
