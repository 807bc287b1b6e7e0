// One CPU rank: runs a collective on its own input `rounds` times, and posts the last output or the error.
import { parentPort, workerData } from "node:worker_threads";
import { loadAddon } from "../../../dist/program/addon.js";

const { options, op, input, outputBytes, step, rounds } = workerData;
try {
  const device = new (loadAddon().Device)(options);
  const buffer = device.allocate(input.length + outputBytes);
  const program = device.compile(
    [JSON.parse(JSON.stringify(op), (key, value) => (key === "buffer" ? buffer : value))],
    { capture: false },
  );
  for (let round = 0; round < rounds; round++) {
    device.upload(buffer, 0, input);
    device.run(program, step);
    device.wait();
  }
  const bytes = new Uint8Array(input.length + outputBytes);
  device.download(buffer, 0, bytes);
  parentPort.postMessage({ bytes });
} catch (error) {
  parentPort.postMessage({ error: error.message });
}
