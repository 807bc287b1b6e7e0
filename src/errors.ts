/** A problem that the operator can fix. The command line prints its message with no stack trace. */
export class UserError extends Error {
  override name = "UserError";
}
