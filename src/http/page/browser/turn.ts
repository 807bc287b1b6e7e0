import type { Message, Progress } from "./api.js";
import { create } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { Meter } from "./meter.js";

/** One question and its reply. */
export class Turn {
  readonly element: HTMLElement;
  readonly question: string;
  readonly #sentAt = performance.now();
  readonly #meter = new Meter();
  readonly #answerView = new MarkdownView();
  readonly #reasoningView = new MarkdownView();
  readonly #foldLabel = create("summary");
  readonly #fold = create("details", [this.#foldLabel, this.#reasoningView.element], { hidden: true });
  readonly #figures = create("span", ["Waiting for the first token…"], { className: "figures" });
  #answer = "";
  #reasoning = "";
  #ending: string | undefined;

  constructor(question: string) {
    this.question = question;
    this.#fold.addEventListener("toggle", () => this.draw());
    const reply = [this.#fold, this.#answerView.element, create("footer", [this.#figures])];
    this.element = create(
      "article",
      [create("p", [question], { className: "question" }), create("div", reply, { className: "reply" })],
      { ariaBusy: "true" },
    );
  }

  get isEmpty(): boolean {
    return this.#answer === "" && this.#reasoning === "";
  }

  /** Reasoning is not sent back: chat templates drop it from earlier turns. */
  get messages(): Message[] {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.#answer },
    ];
  }

  add({ content, reasoning, tokens, finishReason }: Progress): void {
    this.#meter.record({ milliseconds: performance.now() - this.#sentAt, tokens });
    this.#answer += content;
    this.#reasoning += reasoning;
    if (finishReason === "length") this.#ending = "cut off at the token limit";
  }

  /** `ending` says why the reply is incomplete, if it is. */
  end(ending?: string): void {
    this.#ending ??= ending;
    this.element.ariaBusy = "false";
    // The clipboard exists only on HTTPS and localhost.
    if (navigator.clipboard && this.#answer) this.#figures.after(copyButton(this.#answer));
  }

  draw(): void {
    const thinking = this.element.ariaBusy === "true" && this.#answer === "";
    this.#fold.hidden = this.#reasoning.trim() === "";
    this.#foldLabel.textContent = thinking ? "Reasoning…" : "Reasoning";
    if (this.#fold.open) this.#reasoningView.show(this.#reasoning);
    this.#answerView.show(this.#answer);
    this.#figures.textContent = [...this.#meter.figures(), this.#ending].filter(Boolean).join(" · ");
  }
}

function copyButton(text: string): HTMLElement {
  const button = create("button", ["Copy"], { type: "button", className: "quiet" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), 1500);
  });
  return button;
}
