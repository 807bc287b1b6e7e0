import { once } from "node:events";
import { type ClientHttp2Session, connect } from "node:http2";
import { isIPv6 } from "node:net";
import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { Connection, SESSION_OPTIONS, splice } from "./connection.js";
import { COUNT_HEADER, JOIN_PATH, type Link, NODE_HEADER, type NodeSettings, REFUSAL_HEADER } from "./protocol.js";
import { clientTls } from "./tls.js";

const RETRY_MS = 200;
const ATTEMPT_MS = 10_000;

/** The side of any node but node 0. */
export class Spoke implements Link {
  readonly connections: Connection[] = [];
  private session!: ClientHttp2Session;
  private readonly where: string;

  constructor(
    private readonly settings: NodeSettings,
    private readonly onConnection: (node: number, connection: Connection) => void,
  ) {
    const { address, port } = settings;
    this.where = `${isIPv6(address) ? `[${address}]` : address}:${port}`;
  }

  async open(): Promise<void> {
    const { node, count } = this.settings;
    this.session = await this.connect();
    const headers = { ":method": "POST", ":path": JOIN_PATH, [NODE_HEADER]: node, [COUNT_HEADER]: count };
    const stream = this.session.request(headers);
    const [reply] = await once(stream, "response", { signal: AbortSignal.timeout(ATTEMPT_MS) });
    if (reply[":status"] !== 200)
      throw new Error(`Node 0 at ${this.where} refused this node: ${reply[REFUSAL_HEADER]}.`);
    this.connections.push(new Connection(this.session, stream));
    this.onConnection(0, this.connections[0]);
  }

  attach(name: string, socket: Duplex): void {
    splice(socket, this.session.request({ ":method": "POST", ":path": `/${name}` }));
  }

  /** Node 0 may start later than this one, so only a failed handshake is final. */
  private async connect(): Promise<ClientHttp2Session> {
    const { secret, joinTimeoutSeconds } = this.settings;
    const deadline = performance.now() + 1000 * joinTimeoutSeconds;
    for (;;) {
      const session = connect(`https://${this.where}`, { ...SESSION_OPTIONS, ...clientTls(secret) });
      try {
        await once(
          session.on("error", () => {}),
          "connect",
          { signal: AbortSignal.timeout(ATTEMPT_MS) },
        );
        return session;
      } catch (error) {
        session.destroy();
        const { syscall, code = "", name, message } = error as NodeJS.ErrnoException;
        if (!syscall && code !== "ECONNRESET" && name !== "AbortError") {
          const cause = code || message;
          throw new Error(`${this.where} is not a node 0 with this node's OCTAVO_NODE_SECRET (${cause}).`);
        }
        if (performance.now() > deadline) {
          throw new Error(`Node 0 did not answer at ${this.where} in ${joinTimeoutSeconds} s (${message}).`);
        }
      }
      await setTimeout(RETRY_MS);
    }
  }
}
