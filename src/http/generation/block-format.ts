import { continues, type Part } from "../../text/reply/parts.js";
import type { ApiError } from "../errors.js";
import type { ReplyFormat } from "./reply.js";
import type { Delta, Finish, Usage } from "./task.js";

/** For the protocols whose reply is one list of blocks, streamed as named events that open, extend and close each. */
export abstract class BlockFormat implements ReplyFormat {
  /** As streamed so far. Only the last is open. */
  protected readonly blocks: Part[] = [];

  constructor(readonly streamed: boolean) {}

  abstract whole(choices: Delta[]): object;
  abstract errorFrames(error: ApiError): string;
  protected abstract begin(usage: Usage): string;
  protected abstract open(block: Part, index: number): string;
  protected abstract extend(part: Part, index: number): string;
  /** `finish` is given for the last block. */
  protected abstract close(block: Part, index: number, finish?: Finish): string;
  protected abstract end(finish: Finish, usage: Usage): string;

  frames({ opening, parts, usage, finish }: Delta): string {
    let frames = opening ? this.begin(usage) : "";
    for (const part of parts) {
      let block = this.blocks.at(-1);
      if (block === undefined || !continues(block, part)) {
        frames += this.#closeLast();
        block = { ...part, text: "" };
        frames += this.open(block, this.blocks.push(block) - 1);
      }
      block.text += part.text;
      if (part.text !== "") frames += this.extend(part, this.blocks.length - 1);
    }
    return finish ? frames + this.#closeLast(finish) + this.end(finish, usage) : frames;
  }

  lastFrames(): string {
    return "";
  }

  #closeLast(finish?: Finish): string {
    const last = this.blocks.at(-1);
    return last ? this.close(last, this.blocks.length - 1, finish) : "";
  }
}

export function namedEvent<Event extends { type: string }>(event: Event): string {
  return `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`;
}
