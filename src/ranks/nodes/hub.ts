import { once } from "node:events";
import { createSecureServer, type Http2Session, type IncomingHttpHeaders, type ServerHttp2Stream } from "node:http2";
import { createServer } from "node:net";
import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { Connection, SESSION_OPTIONS, splice } from "./connection.js";
import { COUNT_HEADER, JOIN_PATH, type Link, NODE_HEADER, type NodeSettings, REFUSAL_HEADER } from "./protocol.js";
import { serverTls } from "./tls.js";

/** Node 0's side. It listens until every node has joined, and no longer. */
export class Hub implements Link {
  private readonly joined = new Map<number, Connection>();
  private readonly unmatched = new Map<string, Duplex>();
  private readonly server;

  constructor(
    private readonly settings: NodeSettings,
    private readonly onConnection: (node: number, connection: Connection) => void,
    warn: (text: string) => void,
  ) {
    const strangers = new Set<string>();
    this.server = createSecureServer({ ...SESSION_OPTIONS, ...serverTls(settings.secret) })
      .on("stream", (stream, headers) => this.accept(stream, headers))
      .on("tlsClientError", (_, { remoteAddress }) => {
        if (!remoteAddress || strangers.has(remoteAddress)) return;
        strangers.add(remoteAddress);
        warn(`Refused a connection from ${remoteAddress}, which does not have this node's OCTAVO_NODE_SECRET`);
      });
  }

  get connections(): Connection[] {
    return [...this.joined.values()];
  }

  async open(): Promise<void> {
    const { address, port, count, joinTimeoutSeconds } = this.settings;
    // Apart from the server, since closing that also winds up its sessions in newer versions of Node.
    const listener = createServer((socket) => this.server.emit("connection", socket));
    await once(listener.listen(port, address), "listening").catch(({ message }) => {
      throw new Error(
        `Cannot listen on ${address}:${port} (${message}). ` +
          "On node 0, --master-addr must be an address of this machine, and --master-port a free port.",
      );
    });
    await Promise.race([once(this.server, "complete"), setTimeout(1000 * joinTimeoutSeconds)]);
    listener.close();
    const missing = [...Array(count).keys()].filter((node) => node > 0 && !this.joined.has(node));
    if (missing.length === 0) return;
    throw new Error(`Node ${missing.join(" and node ")} did not join ${address}:${port} in ${joinTimeoutSeconds} s.`);
  }

  attach(name: string, socket: Duplex): void {
    const other = this.unmatched.get(name);
    if (other) splice(socket, other);
    else this.unmatched.set(name, socket);
  }

  private accept(stream: ServerHttp2Stream, headers: IncomingHttpHeaders): void {
    const session = stream.session as Http2Session;
    const path = headers[":path"] ?? "";
    const node = Number(headers[NODE_HEADER]);
    stream.on("error", () => {});
    const refusal = path === JOIN_PATH ? this.whyNot(node, Number(headers[COUNT_HEADER])) : this.whyNoPipe(session);
    if (refusal) {
      stream.respond({ ":status": 409, [REFUSAL_HEADER]: refusal }, { endStream: true });
      session.close();
      return;
    }
    stream.respond({ ":status": 200 });
    if (path === JOIN_PATH) this.admit(node, new Connection(session, stream));
    else this.attach(path.slice(1), stream);
  }

  private whyNot(node: number, claimedCount: number): string | undefined {
    const { count } = this.settings;
    if (claimedCount !== count) return `it has --nnodes ${count}`;
    if (!(Number.isInteger(node) && node > 0 && node < count)) return `--node-rank must be from 1 to ${count - 1}`;
    return this.joined.has(node) ? `another node has joined with --node-rank ${node}` : undefined;
  }

  private whyNoPipe(session: Http2Session): string | undefined {
    return this.connections.some((connection) => connection.session === session) ? undefined : "it has not joined";
  }

  private admit(node: number, connection: Connection): void {
    this.joined.set(node, connection);
    this.onConnection(node, connection);
    if (this.joined.size === this.settings.count - 1) this.server.emit("complete");
  }
}
