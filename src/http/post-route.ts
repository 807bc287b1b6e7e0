import type { FastifyContextConfig, FastifyInstance, FastifyReply } from "fastify";
import { ApiError } from "./errors.js";
import type { Service } from "./service.js";

/** A route that takes a JSON body, which may name the model and the request. */
export interface PostRoute<Body> extends FastifyContextConfig {
  url: string;
  read(body: unknown): Body;
  answer(body: Body, reply: FastifyReply): unknown;
}

export function addPostRoute<Body extends { model?: string }>(
  app: FastifyInstance,
  service: Service,
  { url, read, answer, ...config }: PostRoute<Body>,
): void {
  app.post(url, { config }, (request, reply) => {
    const body = read(request.body);
    if (body.model) checkModel(body.model, service);
    return answer(body, reply);
  });
}

export function checkModel(name: string, { servedModelNames }: Service): void {
  if (servedModelNames.includes(name)) return;
  const served = servedModelNames.join(", ");
  throw new ApiError(404, `The model \`${name.slice(0, 200)}\` does not exist. This server has: ${served}.`, "model");
}

/** The body's `request_id` replaces the header's. */
export function settleId({ request_id: id }: { request_id?: string }, reply: FastifyReply): string {
  const { exchange } = reply.request;
  if (id !== undefined) {
    exchange.id = id;
    reply.header("x-request-id", id);
  }
  return exchange.id;
}
