import type { FastifyInstance } from "fastify";
import { encodeWithoutContext } from "../generation/prompts.js";
import { generateReply } from "../generation/reply.js";
import { addPostRoute, settleId } from "../post-route.js";
import type { Service } from "../service.js";
import { anthropicErrorBody, MessageFormat } from "./format.js";
import {
  COUNT_SCHEMA,
  MESSAGES_SCHEMA,
  messagesTask,
  readConversation,
  readCountBody,
  readMessagesBody,
} from "./request.js";

export function addAnthropicRoutes(app: FastifyInstance, service: Service): void {
  addPostRoute(app, service, {
    url: "/v1/messages",
    docs: { summary: "Answer a conversation, in Anthropic's Messages protocol", body: MESSAGES_SCHEMA },
    errorBody: anthropicErrorBody,
    read: readMessagesBody,
    answer(body, reply) {
      const format = new MessageFormat(service, body, settleId(body, reply));
      return generateReply(service, reply, messagesTask(body, service), format);
    },
  });
  addPostRoute(app, service, {
    url: "/v1/messages/count_tokens",
    docs: { summary: "The length of a conversation's prompt", body: COUNT_SCHEMA },
    errorBody: anthropicErrorBody,
    read: readCountBody,
    async answer(body, { request }) {
      const options = { field: "messages", addSpecialTokens: false };
      const tokens = await encodeWithoutContext(service, readConversation(body), options, request.exchange);
      return { input_tokens: tokens.length };
    },
  });
}
