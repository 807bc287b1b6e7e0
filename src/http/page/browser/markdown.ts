/** Markdown becomes elements of our own choosing. HTML and images in it stay the text that the model wrote. */

import { create } from "./dom.js";
import { lexer, type MarkedToken, type Token, type Tokens } from "./marked.js";

/** Shows a text that grows. Blocks that have not changed stay in place, and so does a selection in them. */
export class MarkdownView {
  readonly element = create("div", [], { className: "markdown" });
  #text = "";
  #sources: string[] = [];

  show(text: string): void {
    if (text === this.#text) return;
    this.#text = text;
    try {
      this.#replaceChangedBlocks(text);
    } catch {
      // A model that repeats "> " or "- " nests deeper than the stack allows.
      this.element.replaceChildren(text);
      this.#sources = [];
    }
  }

  #replaceChangedBlocks(text: string): void {
    const blocks = lexer(text).filter(({ type }) => type !== "space");
    let kept = 0;
    while (kept < blocks.length && blocks[kept].raw === this.#sources[kept]) kept++;
    while (this.element.childNodes.length > kept) this.element.lastChild?.remove();
    this.element.append(...renderAll(blocks.slice(kept)));
    this.#sources = blocks.map(({ raw }) => raw);
  }
}

function renderAll(tokens: Token[]): (Node | string)[] {
  return (tokens as MarkedToken[]).map(render);
}

function render(token: MarkedToken): Node | string {
  switch (token.type) {
    case "space":
      return "";
    case "text":
      return token.tokens ? create("span", renderAll(token.tokens)) : token.raw;
    case "escape":
      return token.text;
    case "br":
    case "hr":
      return create(token.type);
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return create(token.type, renderAll(token.tokens));
    case "paragraph":
      return create("p", renderAll(token.tokens));
    case "heading":
      return create(token.depth <= 2 ? "h2" : "h3", renderAll(token.tokens));
    case "codespan":
      return create("code", [token.text]);
    case "code":
      return create("pre", [create("code", [token.text])]);
    case "list":
      return token.ordered
        ? create("ol", renderAll(token.items), { start: Number(token.start) })
        : create("ul", renderAll(token.items));
    case "list_item":
      return create("li", renderAll(token.tokens));
    case "table":
      return create("table", [renderRow("th", token.header), ...token.rows.map((row) => renderRow("td", row))]);
    case "link":
      return /^https?:\/\//i.test(token.href)
        ? create("a", renderAll(token.tokens), { href: token.href, target: "_blank", rel: "noreferrer" })
        : token.raw;
    case "html":
    case "def":
      return "block" in token && !token.block ? token.raw : create("p", [token.raw.trimEnd()]);
    default:
      return token.raw;
  }
}

function renderRow(tag: "th" | "td", cells: Tokens.TableCell[]): Node {
  return create(
    "tr",
    cells.map(({ tokens }) => create(tag, renderAll(tokens))),
  );
}
