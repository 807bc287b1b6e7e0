/** The request's text cannot become a prompt. The message may quote that text, so it is never logged. */
export class PromptError extends Error {
  override name = "PromptError";
}
