/** A refusal or failure to report to the client. Its message may quote the request, so it is never logged. */
export class ApiError extends Error {
  override name = "ApiError";

  /** `field` is the request field at fault. */
  constructor(
    readonly status: number,
    message: string,
    readonly field?: string,
  ) {
    super(message);
  }
}

/** `problem` continues a sentence that starts with the field's name. */
export function badField(field: string, problem: string): ApiError {
  return new ApiError(400, `${field} ${problem}.`, field);
}

const ERROR_TYPES: Record<number, string> = {
  401: "AuthenticationError",
  404: "NotFoundError",
  500: "InternalServerError",
  503: "ServiceUnavailableError",
};

/** OpenAI's shape, with vLLM's types and codes. */
export function errorBody({ status, message, field }: ApiError): object {
  return { error: { message, type: ERROR_TYPES[status] ?? "BadRequestError", param: field ?? null, code: status } };
}
