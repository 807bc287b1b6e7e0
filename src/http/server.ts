import type { AddressInfo } from "node:net";
import cors from "@fastify/cors";
import Fastify, { type FastifyError, type FastifyInstance, type FastifyReply, type FastifyRequest } from "fastify";
import type { Logger } from "pino";
import { UserError } from "../errors.js";
import { Metrics } from "../metrics/metrics.js";
import { Admission } from "./admission.js";
import { addAnthropicRoutes } from "./anthropic/routes.js";
import { requireApiKey } from "./auth.js";
import { ApiError, errorBody } from "./errors.js";
import { readJsonBody } from "./json-body.js";
import { CLIENT_PATIENCE_MS, DEFAULT_MAX_QUEUED_REQUESTS } from "./limits.js";
import { addOpenAiRoutes } from "./openai/routes.js";
import { addOpenApi } from "./openapi.js";
import { addPageRoutes } from "./page/routes.js";
import { toApiError, trackRequests } from "./request-log.js";
import { addResponsesRoute } from "./responses/routes.js";
import type { ServedModel, Service } from "./service.js";
import { addStatusRoutes } from "./status-routes.js";
import { Grammars } from "./structured/grammars.js";

declare module "fastify" {
  interface FastifyContextConfig {
    /** For a protocol whose errors are not in OpenAI's shape. */
    errorBody?: typeof errorBody;
  }
}

export interface HttpServerOptions extends ServedModel {
  /** With none, no key is asked for. */
  apiKeys?: readonly string[];
  /** Origins whose pages may call the API; "*" is any. With none, CORS is off. */
  allowedOrigins?: readonly string[];
  maxQueuedRequests?: number;
  /** In PEM. */
  tls?: { key: Buffer; cert: Buffer };
}

export interface HttpServer {
  /** Resolves to the base URL. */
  listen(host: string, port: number): Promise<string>;
  /** Refuses new work, waits for open requests, fails those that outlast the timeout, and closes. */
  shutdown(timeoutSeconds: number): Promise<void>;
}

/** The kernel cuts this down to net.core.somaxconn. Node's 511 makes a burst of clients wait a second to retry. */
const LISTEN_BACKLOG = 65_535;
/** For the error frames of interrupted streams to leave. */
const FAREWELL_SECONDS = 1;
const MAX_TIMER_MS = 2 ** 31 - 1;

export async function createHttpServer(options: HttpServerOptions): Promise<HttpServer> {
  const { engine, logger, apiKeys = [], allowedOrigins = [], tls } = options;
  const metrics = new Metrics(engine, options.servedModelNames[0]);
  const admission = new Admission(engine, metrics, options.maxQueuedRequests ?? DEFAULT_MAX_QUEUED_REQUESTS);
  const { vocabularySize } = engine.info;
  const text = { ...options.text, endTokens: options.text.endTokens.filter((id) => id >= 0 && id < vocabularySize) };
  const grammars = new Grammars(text, vocabularySize);
  const service: Service = { ...options, text, metrics, admission, grammars };

  const app: FastifyInstance = Fastify({
    ...(tls && { https: tls }),
    requestTimeout: CLIENT_PATIENCE_MS,
    forceCloseConnections: true,
    frameworkErrors: (_error, _request, reply) => sendError(reply, new ApiError(400, "The URL is not valid.")),
  });
  trackRequests(app, logger, metrics);
  if (allowedOrigins.length > 0) {
    const origin = allowedOrigins.includes("*") ? "*" : [...allowedOrigins];
    await app.register(cors, { origin, exposedHeaders: ["x-request-id", "retry-after"] });
  }
  if (apiKeys.length > 0) requireApiKey(app, apiKeys);
  acceptOnlyJson(app, admission);
  reportErrors(app, logger);
  await addOpenApi(app, options.version);
  addStatusRoutes(app, service);
  addPageRoutes(app);
  addOpenAiRoutes(app, service);
  addResponsesRoute(app, service);
  addAnthropicRoutes(app, service);
  await app.ready();

  return {
    async listen(host, port) {
      try {
        await app.listen({ host, port, backlog: LISTEN_BACKLOG });
      } catch (error) {
        throw new UserError(
          `Cannot listen on ${host}:${port} (${(error as Error).message}). Pick another --port or --host.`,
        );
      }
      const bound = app.server.address() as AddressInfo;
      return `${tls ? "https" : "http"}://${host.includes(":") ? `[${host}]` : host}:${bound.port}`;
    },
    async shutdown(timeoutSeconds) {
      await waitAtMost(timeoutSeconds, admission.drain());
      admission.interruptAll();
      await waitAtMost(FAREWELL_SECONDS, admission.drain());
      await Promise.all([app.close(), grammars.close()]);
    },
  };
}

/** Any web page can post text/plain to a local server without asking first; it cannot post JSON. */
function acceptOnlyJson(app: FastifyInstance, admission: Admission): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser("application/json", ({ raw, exchange }: FastifyRequest) =>
    readJsonBody(raw, exchange, admission),
  );
}

function reportErrors(app: FastifyInstance, logger: Logger): void {
  app.setErrorHandler((error: FastifyError, request, reply) => {
    const { statusCode = 500 } = error;
    const message =
      statusCode === 415 ? "The body must be JSON, sent with `Content-Type: application/json`." : error.message;
    const refusal = statusCode < 500 ? new ApiError(statusCode, message) : error;
    // Fastify would close the connection on a bad body, and a client that is still sending would miss the reason.
    reply.removeHeader("connection");
    sendError(reply, toApiError(refusal, request.exchange, logger), request.routeOptions.config.errorBody);
  });
  app.setNotFoundHandler((_request, reply) => {
    sendError(reply, new ApiError(404, "There is no such route. /openapi.json lists them."));
  });
}

function sendError(reply: FastifyReply, error: ApiError, spell = errorBody): void {
  if (error.status === 503) reply.header("retry-after", "1");
  reply.code(error.status).send(spell(error));
}

function waitAtMost(seconds: number, event: Promise<void>): Promise<void> {
  return new Promise((resolve) => {
    const timer = setTimeout(resolve, Math.min(seconds * 1000, MAX_TIMER_MS));
    event.then(resolve).then(() => clearTimeout(timer));
  });
}
