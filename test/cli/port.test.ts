import { once } from "node:events";
import { createServer, Server } from "node:net";
import { expect, onTestFinished, test, vi } from "vitest";
import { checkPortIsFree } from "../../src/cli/port.js";
import { freePort, listenOnLoopback } from "../support/loopback.js";

test.each(["127.0.0.1", "localhost"])(
  "a free port on %s passes, without being opened, and stays free",
  async (host) => {
    const port = await freePort();
    const listen = vi.spyOn(Server.prototype, "listen");
    onTestFinished(() => listen.mockRestore());
    for (const checked of [0, port, port]) await checkPortIsFree(host, checked);
    expect(listen).not.toHaveBeenCalled();
    const server = createServer().listen(port, host);
    await once(server, "listening");
    server.close();
  },
);

test("a port in use is refused, and its holder hears nothing", async () => {
  const { server, url } = await listenOnLoopback((_, response) => response.end());
  const onConnection = vi.fn();
  server.on("connection", onConnection);
  await expect(checkPortIsFree("127.0.0.1", Number(new URL(url).port))).rejects.toThrow(/EADDRINUSE.*another --port/);
  await fetch(url);
  expect(onConnection).toHaveBeenCalledOnce();
});
