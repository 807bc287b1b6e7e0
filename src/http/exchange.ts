import { randomUUID } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import { ApiError } from "./errors.js";

/** What a client may name its request: text that is harmless in a header, a log line and a reply. */
export const REQUEST_ID = /^[\w.:=+/@-]{1,128}$/;

/** 499 is the status that proxies log for a client that left. It is never sent. */
export const CLIENT_GONE = new ApiError(499, "The client closed the connection.");

/** Facts about a request for its log line. Nothing that the client wrote belongs here. */
export interface RequestFacts {
  /** Overrides the HTTP status, which a stream sends before it can know of a failure. */
  status?: number;
  sequences?: number;
  promptTokens?: number;
  cachedTokens?: number;
  completionTokens?: number;
  queuedMs?: number;
  firstTokenMs?: number;
  finish?: string;
}

/** The life of one HTTP request, from its headers until its reply is sent or its connection closes. */
export class Exchange {
  readonly arrival = performance.now();
  readonly facts: RequestFacts = {};
  id: string;
  bodyBytes = 0;
  /** Why work on the request must stop. */
  interruption: ApiError | undefined;
  onInterrupt: ((reason: ApiError) => void) | undefined;
  readonly #closeListeners: (() => void)[] = [];

  constructor(request: IncomingMessage, response: ServerResponse) {
    const given = request.headers["x-request-id"];
    this.id = typeof given === "string" && REQUEST_ID.test(given) ? given : randomUUID();
    const { socket } = request;
    const close = (): void => {
      socket.off("close", close);
      if (!response.writableEnded) this.facts.status = CLIENT_GONE.status;
      this.interrupt(CLIENT_GONE);
      for (const listener of this.#closeListeners.splice(0)) listener();
    };
    response.once("close", close);
    // A pipelined reply that is still waiting for the socket is not told when it closes.
    if (response.socket === null) socket.setMaxListeners(0).once("close", close);
  }

  onClose(listener: () => void): void {
    this.#closeListeners.push(listener);
  }

  interrupt(reason: ApiError): void {
    if (this.interruption) return;
    this.interruption = reason;
    this.onInterrupt?.(reason);
  }

  throwIfInterrupted(): void {
    if (this.interruption) throw this.interruption;
  }
}

declare module "fastify" {
  interface FastifyRequest {
    exchange: Exchange;
  }
}
