import { EventEmitter } from "node:events";
import type { Http2Session, Http2Stream } from "node:http2";
import type { Duplex } from "node:stream";
import type { NodeMessage } from "./protocol.js";

/** Wide enough that neither a step nor a stage's activations wait for an acknowledgement. */
const WINDOW_BYTES = 2 ** 24;
export const SESSION_OPTIONS = { settings: { initialWindowSize: WINDOW_BYTES }, maxSessionMemory: 1024 };

/** A machine that loses power or its network closes nothing. This many seconds without an answer count as that. */
const SILENT_SECONDS = 8;

/** A frame starts with its payload's length in bytes, then 1 for a step or 0 for a message in JSON. */
const HEADER_BYTES = 8;

interface ConnectionEvents {
  message: [message: NodeMessage];
  step: [step: Int32Array];
  /** Once. */
  closed: [reason: string];
}

/** Joins two byte streams. Neither's end is passed on: the loss of a node is its connection's to report. */
export function splice(a: Duplex, b: Duplex): void {
  a.on("error", () => {}).pipe(b, { end: false });
  b.on("error", () => {}).pipe(a, { end: false });
}

/** What node 0 and another node say to each other, in order, on the stream by which that node joined. */
export class Connection extends EventEmitter<ConnectionEvents> {
  private header: Buffer | null = null;
  private reason = "its connection closed";

  constructor(
    readonly session: Http2Session,
    private readonly stream: Http2Stream,
  ) {
    super();
    session.setLocalWindowSize(WINDOW_BYTES);
    const heartbeat = this.startHeartbeat();
    stream
      .on("readable", () => this.readFrames())
      .on("end", () => stream.end())
      .on("error", () => {})
      .on("close", () => {
        clearInterval(heartbeat);
        this.emit("closed", this.reason);
      });
  }

  send(message: NodeMessage): void {
    this.write(Buffer.from(JSON.stringify(message)), 0);
  }

  sendStep(step: Int32Array): void {
    this.write(new Uint8Array(step.buffer, step.byteOffset, step.byteLength), 1);
  }

  /** `closed` follows once the other side has read everything. */
  end(): void {
    this.stream.end();
  }

  private write(payload: Uint8Array, isStep: number): void {
    const header = new Uint8Array(Uint32Array.of(payload.length, isStep).buffer);
    if (this.stream.writable) this.stream.write(Buffer.concat([header, payload]));
  }

  private readFrames(): void {
    for (;;) {
      this.header ??= this.stream.read(HEADER_BYTES);
      if (this.header?.length !== HEADER_BYTES) return;
      const [bytes, isStep] = [this.header.readUInt32LE(0), this.header.readUInt32LE(4)];
      const payload: Buffer | null = this.stream.read(bytes);
      if (payload?.length !== bytes) return;
      this.header = null;
      if (isStep) this.emit("step", new Int32Array(new Uint8Array(payload).buffer));
      else this.emit("message", JSON.parse(payload.toString()));
    }
  }

  /** Counts ticks rather than reading the clock, so time in which this process was suspended does not count. */
  private startHeartbeat(): NodeJS.Timeout {
    let unanswered = 0;
    return setInterval(() => {
      if (unanswered === SILENT_SECONDS) {
        this.reason = `it did not answer for ${SILENT_SECONDS} s`;
        this.session.destroy();
      } else if (unanswered++ === 0 && !this.session.destroyed) {
        this.session.ping((error) => {
          if (!error) unanswered = 0;
        });
      }
    }, 1000);
  }
}
