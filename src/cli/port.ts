import { lookup } from "node:dns/promises";
import { once } from "node:events";
import { connect } from "node:net";
import { UserError } from "../errors.js";

/**
 * Fails before a long load rather than after it. It must not listen, or a TCP probe could take the server for a ready
 * one. Node binds without listening only to connect, so the socket connects to itself, and only the binding counts.
 */
export async function checkPortIsFree(host: string, port: number): Promise<void> {
  try {
    const { address } = await lookup(host);
    const socket = connect({ localAddress: address, localPort: port, host: address, port });
    await once(socket, "connect");
    socket.resetAndDestroy();
  } catch (error) {
    const { syscall, message } = error as NodeJS.ErrnoException;
    if (syscall === "connect") return;
    throw new UserError(`Cannot listen on ${host}:${port} (${message}). Pick another --port or --host.`);
  }
}
