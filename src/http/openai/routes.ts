import type { FastifyInstance, FastifyReply } from "fastify";
import { ApiError } from "../errors.js";
import { generateReply } from "../generation/reply.js";
import type { Service } from "../service.js";
import { CHAT_SCHEMA, ChatFormat, chatTask, readChatBody } from "./chat.js";
import { COMPLETION_SCHEMA, CompletionFormat, completionTask, readCompletionBody } from "./completions.js";
import type { SharedBody } from "./sampling-fields.js";
import {
  DETOKENIZE_SCHEMA,
  detokenize,
  readDetokenizeBody,
  readTokenizeBody,
  TOKENIZE_SCHEMA,
  tokenize,
} from "./tokenize.js";

export function addOpenAiRoutes(app: FastifyInstance, service: Service): void {
  const post = <Body extends { model?: string }>(
    url: string,
    docs: { summary: string; body: object },
    read: (body: unknown) => Body,
    answer: (body: Body, reply: FastifyReply) => unknown,
  ): void => {
    app.post(url, { config: { docs } }, (request, reply) => {
      const body = read(request.body);
      if (body.model) checkModel(body.model, service);
      return answer(body, reply);
    });
  };

  post("/v1/chat/completions", { summary: "Answer a conversation", body: CHAT_SCHEMA }, readChatBody, (body, reply) =>
    generateReply(service, reply, chatTask(body, service), new ChatFormat(service, body, settleId(body, reply))),
  );
  post("/v1/completions", { summary: "Continue text", body: COMPLETION_SCHEMA }, readCompletionBody, (body, reply) => {
    const task = completionTask(body, service);
    return generateReply(service, reply, task, new CompletionFormat(service, body, settleId(body, reply)));
  });
  post("/tokenize", { summary: "Text or messages to ids", body: TOKENIZE_SCHEMA }, readTokenizeBody, (body, reply) => {
    service.admission.admit(reply.request.exchange, 1);
    return tokenize(body, service);
  });
  post("/detokenize", { summary: "Ids to text", body: DETOKENIZE_SCHEMA }, readDetokenizeBody, (body) =>
    detokenize(body, service),
  );
  addModelRoutes(app, service);
}

function addModelRoutes(app: FastifyInstance, service: Service): void {
  const created = Math.floor(Date.now() / 1000);
  const describe = (id: string): object => ({
    id,
    object: "model",
    created,
    owned_by: "octavo",
    root: service.modelRoot,
    parent: null,
    max_model_len: service.engine.info.maxModelLength,
  });
  app.get("/v1/models", { config: { docs: { summary: "The served model, under each of its names" } } }, () => ({
    object: "list",
    data: service.servedModelNames.map(describe),
  }));
  // A wildcard, because hub ids hold a slash.
  app.get<{ Params: { "*": string } }>("/v1/models/*", ({ params }) => {
    checkModel(params["*"], service);
    return describe(params["*"]);
  });
}

function checkModel(name: string, { servedModelNames }: Service): void {
  if (servedModelNames.includes(name)) return;
  const served = servedModelNames.join(", ");
  throw new ApiError(404, `The model \`${name.slice(0, 200)}\` does not exist. This server has: ${served}.`, "model");
}

/** The body's `request_id` replaces the header's. */
function settleId({ request_id: id }: SharedBody, reply: FastifyReply): string {
  const { exchange } = reply.request;
  if (id !== undefined) {
    exchange.id = id;
    reply.header("x-request-id", id);
  }
  return exchange.id;
}
