/** A conversation as every protocol describes it, before any template has seen it. */

export interface ToolCall {
  id: string;
  name: string;
  /** An object, or the JSON text of one. */
  arguments: string | object;
}

export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string;
  name?: string;
  reasoning?: string;
  calls?: ToolCall[];
  /** The call that a tool's message answers. */
  callId?: string;
}

/** In OpenAI's chat shape, which is what templates read. */
export interface Tool {
  type: "function";
  function: { name: string; description?: string | null; parameters?: Record<string, unknown> | null };
}

export interface Conversation {
  messages: ChatMessage[];
  tools?: readonly Tool[];
  /** How the prompt ends: opening the assistant's turn, inside the last message, or after it. */
  ending: "new-turn" | "continue" | "closed";
  /** Further template variables, such as `enable_thinking`. */
  variables: Record<string, unknown>;
}
