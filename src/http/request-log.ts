import type { FastifyInstance } from "fastify";
import type { Logger } from "pino";
import type { Metrics } from "../metrics/metrics.js";
import { ApiError } from "./errors.js";
import { Exchange } from "./exchange.js";

/** Gives each request its `Exchange`, and logs and counts it once, however it ends. */
export function trackRequests(app: FastifyInstance, logger: Logger, metrics: Metrics): void {
  app.decorateRequest("exchange");
  app.addHook("onRequest", (request, reply, done) => {
    const exchange = new Exchange(request.raw, reply.raw);
    request.exchange = exchange;
    reply.header("x-request-id", exchange.id);
    exchange.onClose(() => {
      // The route, not the URL: a URL is the client's text, and may hold a key.
      const { url: route = "unknown", config } = request.routeOptions;
      const { status = reply.raw.statusCode, ...facts } = exchange.facts;
      const totalMs = roundMs(performance.now() - exchange.arrival);
      metrics.replies.inc({ route, status });
      const line = { id: exchange.id, method: request.method, route, status, ...facts, totalMs };
      logger[config.probe ? "debug" : "info"](line, "request");
    });
    done();
  });
}

export function roundMs(milliseconds: number): number {
  return Math.round(milliseconds * 10) / 10;
}

/** Passes an `ApiError` through. Anything else is a bug: it is logged without its message, which may quote a prompt. */
export function toApiError(error: unknown, exchange: Exchange, logger: Logger): ApiError {
  if (error instanceof ApiError) return error;
  const { name, message, stack = "" } = error instanceof Error ? error : new Error();
  logger.error({ id: exchange.id, error: name, stack: stack.replace(message, "") }, "unexpected error");
  return new ApiError(500, `An internal error occurred. The server's log has it under request ${exchange.id}.`);
}
