import type { FastifyInstance } from "fastify";
import { generateReply } from "../generation/reply.js";
import { addPostRoute, checkModel, settleId } from "../post-route.js";
import type { Service } from "../service.js";
import { CHAT_SCHEMA, ChatFormat, chatCompletionTask, readChatBody } from "./chat.js";
import { COMPLETION_SCHEMA, CompletionFormat, completionTask, readCompletionBody } from "./completions.js";
import {
  DETOKENIZE_SCHEMA,
  detokenize,
  readDetokenizeBody,
  readTokenizeBody,
  TOKENIZE_SCHEMA,
  tokenize,
} from "./tokenize.js";

export function addOpenAiRoutes(app: FastifyInstance, service: Service): void {
  addPostRoute(app, service, {
    url: "/v1/chat/completions",
    docs: { summary: "Answer a conversation", body: CHAT_SCHEMA },
    read: readChatBody,
    answer(body, reply) {
      const task = chatCompletionTask(body, service);
      return generateReply(service, reply, task, new ChatFormat(service, body, settleId(body, reply)));
    },
  });
  addPostRoute(app, service, {
    url: "/v1/completions",
    docs: { summary: "Continue text", body: COMPLETION_SCHEMA },
    read: readCompletionBody,
    answer(body, reply) {
      const task = completionTask(body, service);
      return generateReply(service, reply, task, new CompletionFormat(service, body, settleId(body, reply)));
    },
  });
  addTokenizerRoutes(app, service);
  addModelRoutes(app, service);
}

function addTokenizerRoutes(app: FastifyInstance, service: Service): void {
  addPostRoute(app, service, {
    url: "/tokenize",
    docs: { summary: "Text or messages to ids", body: TOKENIZE_SCHEMA },
    read: readTokenizeBody,
    answer: (body, { request }) => tokenize(body, service, request.exchange),
  });
  addPostRoute(app, service, {
    url: "/detokenize",
    docs: { summary: "Ids to text", body: DETOKENIZE_SCHEMA },
    read: readDetokenizeBody,
    answer: (body) => detokenize(body, service),
  });
  app.get("/tokenizer_info", { config: { docs: { summary: "The special tokens and the chat template" } } }, () => ({
    ...{ bos_token: null, eos_token: null, pad_token: null, ...service.text.specialTokens },
    chat_template: service.text.chatTemplate?.source ?? null,
  }));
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
