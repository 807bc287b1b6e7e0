/** What no request may exceed. docs/api.md lists the same figures. */
export const LIMITS = {
  bodyBytes: 16 * 2 ** 20,
  nesting: 64,
  /** Strings, objects and arrays in one body: each costs the parser far more than its few bytes suggest. */
  bodyValues: 200_000,
  messages: 4096,
  /** Tools in a request, and calls in a message. */
  tools: 1024,
  prompts: 2048,
  choices: 128,
  /** Prompts times n. */
  sequences: 4096,
  /** Summed over sequences, each of which holds its own copy of its prompt. */
  promptTokens: 2 ** 24,
  /** Logprobs that a reply could hold, alternatives included. */
  logprobs: 2 ** 21,
  /** For text that need not fit the context: /tokenize, /detokenize and prompts to truncate. */
  textTokens: 2 ** 19,
  stopStrings: 64,
  stopStringLength: 256,
  /** Entries in each of logit_bias, allowed_token_ids and stop_token_ids, which travel with every step. */
  tokenList: 1024,
  cacheSaltLength: 1024,
} as const;

/** Sequences that may wait beyond those that the engine can run at once. */
export const DEFAULT_MAX_QUEUED_REQUESTS = 8192;
/** The bodies of all open requests together, from their first byte on. Parsed, they take up to four times as much. */
export const MAX_OPEN_BODY_BYTES = 2 ** 28;
/** How long a client may take to send its request, or go without reading a reply that is waiting for it. */
export const CLIENT_PATIENCE_MS = 120_000;
