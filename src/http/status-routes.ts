import type { FastifyInstance, FastifyReply } from "fastify";
import type { Service } from "./service.js";

export function addStatusRoutes(app: FastifyInstance, { admission, metrics, version }: Service): void {
  const health = (_request: unknown, reply: FastifyReply): void => {
    if (admission.outage) throw admission.outage;
    reply.send();
  };
  const summary = "200 while serving; 503 once the engine has failed or shutdown has begun";
  app.get("/health", { config: { probe: true, docs: { summary } } }, health);
  app.route({ method: ["GET", "POST"], url: "/ping", config: { docs: { summary } }, handler: health });
  app.get("/metrics", { config: { probe: true, docs: { summary: "Prometheus metrics" } } }, (_request, reply) => {
    reply.type(metrics.contentType);
    return metrics.scrape();
  });
  app.get("/version", { config: { docs: { summary: "The server's version" } } }, () => ({ version }));
}
