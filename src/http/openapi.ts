import swagger from "@fastify/swagger";
import type { FastifyInstance } from "fastify";

declare module "fastify" {
  interface FastifyContextConfig {
    /** Kept apart from the route's `schema`, which fastify would compile again while the server is starting. */
    docs?: { summary: string; body?: object };
  }
}

/** Serves /openapi.json, which describes every route added after this call. */
export async function addOpenApi(app: FastifyInstance, version: string): Promise<void> {
  await app.register(swagger, {
    openapi: {
      openapi: "3.1.0",
      info: { title: "Octavo", version },
      components: { securitySchemes: { apiKey: { type: "http", scheme: "bearer" } } },
    },
    transform: ({ url, route: { config } }) => ({
      url,
      schema: { ...config?.docs, hide: !config?.docs, security: config?.probe ? [] : [{ apiKey: [] }] },
    }),
  });
  app.get("/openapi.json", { config: { docs: { summary: "This description" } } }, () => app.swagger());
}
