/** Every call makes new random text, so that a repeat finds neither its prompt nor its grammar in a cache. */

export interface Round {
  /** Sent together, and timed. */
  bodies: object[];
  /** Answered first, and not timed. */
  earlier?: object;
  /** A stream that starts just before, and is dropped afterwards. */
  rival?: object;
}

export interface RequestCase {
  name: string;
  path: string;
  make(): Round;
}

/** Each is one token in common vocabularies. */
const WORDS = (
  "time year people way day man thing woman life child world school state family student group country problem hand " +
  "part place case week company system program question work night point home water room mother area money story fact"
).split(" ");
const TOKEN_IDS = 30_000;

const list = <Item>(length: number, item: (index: number) => Item): Item[] => Array.from({ length }, (_, i) => item(i));
const random = (limit: number): number => Math.floor(Math.random() * limit);
const words = (count: number, gap = " "): string => list(count, () => WORDS[random(WORDS.length)]).join(gap);
const tokens = (count: number): number[] => list(count, () => random(TOKEN_IDS));
const turns = (count: number, length = 8): object[] =>
  list(count, (turn) => ({ role: turn % 2 === 0 ? "user" : "assistant", content: words(length) }));
const spelled = (count: number): string => count.toLocaleString("en");

function objectSchema(): object {
  const fields = ["integer", "boolean", "string", "number"].map((type) => [words(4, "_"), { type }] as const);
  return { type: "object", properties: Object.fromEntries(fields), required: fields.map(([name]) => name) };
}

function listFormat(): object {
  return {
    type: "json_schema",
    json_schema: { name: "rows", schema: { type: "array", items: objectSchema(), minItems: 50 } },
  };
}

function toolList(count: number): object[] {
  const tool = (index: number): object => ({
    name: `tool_${index}`,
    description: words(20),
    parameters: objectSchema(),
  });
  return list(count, (index) => ({ type: "function", function: tool(index) }));
}

function alike(name: string, path: string, body: () => object, count = 1): RequestCase {
  return { name, path, make: () => ({ bodies: list(count, body) }) };
}

const COMPLETIONS = "/v1/completions";
const CHAT = "/v1/chat/completions";

function completion(name: string, fields: () => object, count = 1): RequestCase {
  return alike(name, COMPLETIONS, () => ({ prompt: tokens(8), stream: true, ...fields() }), count);
}

/** The requests share their `fields`. If those are `known`, the server has seen them just before. */
function chat(name: string, fields: () => object, { count = 1, known = false } = {}): RequestCase {
  const make = (): Round => {
    const shared = fields();
    const body = (): object => ({ messages: turns(1), stream: true, ...shared });
    return { bodies: list(count, body), earlier: known ? body() : undefined };
  };
  return { name, path: CHAT, make };
}

function nextTurn(count: number): RequestCase {
  const make = (): Round => {
    const messages = turns(2 * count - 1, 50);
    return { earlier: { messages: messages.slice(0, -2) }, bodies: [{ messages, stream: true }] };
  };
  return { name: `Turn ${count} of a chat`, path: CHAT, make };
}

function sharedPrefixes(): Round {
  const prefixes = list(2, () => tokens(4000));
  const body = (index: number): object => ({ prompt: [...prefixes[index % 2], ...tokens(8)], stream: true });
  return { earlier: { prompt: prefixes }, bodies: list(100, body) };
}

const ROUTES: [name: string, path: string, prompt: () => object][] = [
  ["Completions", COMPLETIONS, () => ({ prompt: tokens(8) })],
  ["Chat", CHAT, () => ({ messages: turns(1) })],
  ["Responses", "/v1/responses", () => ({ input: words(8) })],
  ["Messages", "/v1/messages", () => ({ messages: turns(1) })],
];
const FIRST_TOKEN_ONLY = { max_tokens: 1 };

export const REQUEST_CASES: readonly RequestCase[] = [
  ...ROUTES.flatMap(([route, path, prompt]) => [
    alike(`${route}, 1 stream`, path, () => ({ ...prompt(), stream: true })),
    alike(`${route}, 1 unstreamed`, path, prompt),
    alike(`${route}, 100 streams`, path, () => ({ ...prompt(), stream: true }), 100),
    alike(`${route}, 1,000 streams`, path, () => ({ ...prompt(), stream: true }), 1000),
    alike(`${route}, 1,000 unstreamed`, path, prompt, 1000),
  ]),
  ...[16, 1000].map((count) =>
    completion(`Batch of ${spelled(count)} prompts`, () => ({ prompt: list(count, () => tokens(8)), stream: false })),
  ),
  ...[1000, 10_000, 100_000].map((length) =>
    completion(`Prompt of ${spelled(length)}`, () => ({ prompt: tokens(length) })),
  ),
  completion("n = 16, prompt of 1,000", () => ({ prompt: tokens(1000), n: 16, temperature: 1 })),
  ...[1000, 10_000].map((length) =>
    completion(`Prompt logprobs of ${spelled(length)}`, () => ({
      prompt: tokens(length),
      prompt_logprobs: 5,
      stream: false,
      ...FIRST_TOKEN_ONLY,
    })),
  ),
  ...[1, 100].flatMap((count) => [
    chat(`20 top logprobs, ${count} at once`, () => ({ logprobs: true, top_logprobs: 20 }), { count }),
    chat(`64 stop strings, ${count} at once`, () => ({ stop: list(64, () => words(6)) }), { count }),
    chat(`Top-p and penalties, ${count} at once`, () => ({ temperature: 1, top_p: 0.9, presence_penalty: 1 }), {
      count,
    }),
  ]),
  ...["auto", "required"].flatMap((tool_choice) => [
    chat(`5 new tools, ${tool_choice}`, () => ({ tools: toolList(5), tool_choice })),
    chat(`50 new tools, ${tool_choice}`, () => ({ tools: toolList(50), tool_choice })),
    chat(`50 known tools, ${tool_choice}`, () => ({ tools: toolList(50), tool_choice }), { known: true }),
  ]),
  chat("New schema", () => ({ response_format: listFormat() })),
  ...[1, 100, 1000].map((count) =>
    chat(`Known schema, ${spelled(count)} at once`, () => ({ response_format: listFormat() }), { count, known: true }),
  ),
  { name: "100 streams share 2 prefixes of 4,000", path: COMPLETIONS, make: sharedPrefixes },
  nextTurn(20),
  nextTurn(200),
  ...[10_000, 100_000].flatMap((length) => [
    alike(`Tokenize ${spelled(length)}`, "/tokenize", () => ({ prompt: words(length) })),
    alike(`Detokenize ${spelled(length)}`, "/detokenize", () => ({ tokens: tokens(length) })),
    alike(`Count tokens of ${spelled(length)}`, "/v1/messages/count_tokens", () => ({ messages: turns(1, length) })),
  ]),
  // Last, since steps of the dropped prompt outlast the case.
  {
    name: "Short prompt behind 100,000",
    path: COMPLETIONS,
    make: () => ({
      rival: { prompt: tokens(100_000), stream: true },
      bodies: [{ prompt: tokens(8), ...FIRST_TOKEN_ONLY }],
    }),
  },
];
