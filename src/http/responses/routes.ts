import type { FastifyInstance } from "fastify";
import { generateReply } from "../generation/reply.js";
import { addPostRoute, settleId } from "../post-route.js";
import type { Service } from "../service.js";
import { ResponseFormat } from "./format.js";
import { RESPONSE_SCHEMA, readResponseBody, responseTask } from "./request.js";

export function addResponsesRoute(app: FastifyInstance, service: Service): void {
  addPostRoute(app, service, {
    url: "/v1/responses",
    docs: { summary: "Answer a conversation, in OpenAI's Responses protocol", body: RESPONSE_SCHEMA },
    read: readResponseBody,
    answer(body, reply) {
      const format = new ResponseFormat(service, body, settleId(body, reply));
      return generateReply(service, reply, responseTask(body, service), format);
    },
  });
}
