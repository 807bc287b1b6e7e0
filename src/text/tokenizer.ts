import { Tokenizer as RustTokenizer } from "tokenizers";
import { UserError } from "../errors.js";
import { Lanes } from "./encoding/lanes.js";
import { PieceCache } from "./encoding/piece-cache.js";
import { PromptError } from "./errors.js";
import type { Steps } from "./pacing.js";
import { byteLevelBytes, type Spelling, sentencePieceBytes, Vocabulary } from "./vocabulary.js";

interface AddedToken {
  id: number;
  content: string;
  special: boolean;
  lstrip?: boolean;
  single_word?: boolean;
}

interface DecoderDefinition {
  type: string;
  decoders?: DecoderDefinition[];
  pattern?: { String?: string };
  prepend_scheme?: string;
  add_prefix_space?: boolean;
}

/** The parts of tokenizer.json that are read here rather than in Rust. */
export interface TokenizerDefinition {
  added_tokens?: AddedToken[];
  normalizer?: object | null;
  decoder?: DecoderDefinition | null;
}

export interface EncodeOptions {
  /** Lets the tokenizer add its own BOS or EOS. */
  addSpecialTokens: boolean;
  /** The most tokens that the caller can use. */
  limit: number;
  /** As `PieceCache.encode` takes it. */
  cacheSalt?: string;
}

/**
 * Unicode noncharacters that split a control token's spelling. Added tokens are matched first, and miss it; the
 * normaliser then removes the splitter, so the spelling is encoded as ordinary text.
 */
const SPLITTER = "\ufdd0\ufdef";

/** Tags that frame a tool's data. They are ordinary tokens, and some clients write them in their own prompts. */
const FRAMING_TAG = /^<\/?(tool\w*|think)>$/;
const CHARACTERS_PER_STEP = 16_384;

/** Above the characters a token of ordinary text, so that a text that fits is nearly always encoded once. */
const PROBE_CHARACTERS_PER_TOKEN = 6;
/** Cutting a text changes its last word's tokens, by far fewer than this. */
const PROBE_SLACK_TOKENS = 256;
/**
 * The splitting regexes backtrack over a run of spaces or letters. After ten million retries Oniguruma fails, and the
 * binding then aborts the process. So every stretch this long must hold both white space and something else.
 */
const LONGEST_RUN = 2 ** 18;
const NOT_BLANK = new RegExp(`[^\\p{White_Space}\u180e${SPLITTER}]`, "u");

export class Tokenizer {
  readonly vocabulary: Vocabulary;
  readonly #rust: RustTokenizer;
  readonly #lanes: Lanes;
  readonly #pieces: PieceCache;
  readonly #controlStart: RegExp;
  readonly #controlOrTagStart: RegExp;
  readonly #longestAdded: number;

  constructor(definition: TokenizerDefinition) {
    const added = definition.added_tokens ?? [];
    const removeSplitter = { type: "Replace", pattern: { String: SPLITTER }, content: "" };
    const json = JSON.stringify({
      ...definition,
      // Quantisation tools often save their calibration's truncation and padding into the file.
      truncation: null,
      padding: null,
      added_tokens: added.map((token) => (isControlOrTag(token) ? { ...token, normalized: false } : token)),
      normalizer: { type: "Sequence", normalizers: [removeSplitter, definition.normalizer].filter(Boolean) },
    });
    this.#rust = RustTokenizer.fromString(json);
    this.#lanes = new Lanes(this.#rust, json);
    this.#pieces = new PieceCache(safeCuts(added), (texts) => this.#lanes.encode({ texts, addSpecialTokens: false }));
    this.#controlStart = startOfAny(added.filter(isControl));
    this.#controlOrTagStart = startOfAny(added.filter(isControlOrTag));
    this.#longestAdded = added.reduce((longest, { content }) => Math.max(longest, content.length), 0);
    this.vocabulary = this.#readVocabulary(definition.decoder, added);
  }

  /** Resolves to undefined if the text has more than `limit` tokens, without encoding much more than that. */
  async encode(text: string, { addSpecialTokens, limit, cacheSalt }: EncodeOptions): Promise<Int32Array | undefined> {
    const surelyTooMany = limit + PROBE_SLACK_TOKENS;
    for (let length = surelyTooMany * PROBE_CHARACTERS_PER_TOKEN; length < text.length; length *= 2) {
      const probe = await this.#encode(text.slice(0, length), false, cacheSalt);
      if (probe.length > surelyTooMany) return undefined;
    }
    const ids = await this.#encode(text, addSpecialTokens, cacheSalt);
    return ids.length > limit ? undefined : ids;
  }

  /** Marks the text so that `encode` reads any control token spelled in it as plain text. */
  *neutralize(text: string, tagsToo: boolean): Steps<string> {
    const pattern = tagsToo ? this.#controlOrTagStart : this.#controlStart;
    let marked = "";
    for (let start = 0; start < text.length; ) {
      const cutsPair = (text.codePointAt(start + CHARACTERS_PER_STEP - 1) ?? 0) > 0xffff;
      const length = CHARACTERS_PER_STEP + Number(cutsPair);
      // It runs on, so that a spelling that starts in this step is seen whole.
      const window = text.slice(start, start + length + this.#longestAdded);
      const changed = window.replace(pattern, (first, offset) => (offset < length ? first + SPLITTER : first));
      marked += changed.slice(0, changed.length - Math.max(0, window.length - length));
      start += length;
      yield;
    }
    return marked;
  }

  tokenNamed(name: string): number | undefined {
    return this.#rust.tokenToId(name) ?? undefined;
  }

  /** Empty for the ids that pad an embedding beyond the tokenizer. */
  nameOf(token: number): string {
    return this.#rust.idToToken(token) ?? "";
  }

  async #encode(text: string, addSpecialTokens: boolean, cacheSalt?: string): Promise<Int32Array> {
    refuseLongRuns(text);
    if (!addSpecialTokens) return this.#pieces.encode(text, cacheSalt);
    return (await this.#lanes.encode({ texts: [text], addSpecialTokens }))[0];
  }

  #readVocabulary(decoder: TokenizerDefinition["decoder"], added: AddedToken[]): Vocabulary {
    const steps = decoder?.decoders ?? (decoder ? [decoder] : []);
    const byteLevel = steps.some(({ type }) => type === "ByteLevel");
    if (!byteLevel && !steps.some(({ type, pattern }) => type === "Metaspace" || pattern?.String === "▁")) {
      throw new UserError(`its decoder (${decoder?.type ?? "none"}) is neither byte-level nor SentencePiece-style`);
    }
    const addedByName = new Map(added.map((token) => [token.content, token]));
    const spell = (token: number): Spelling => {
      const name = this.nameOf(token);
      const addedToken = addedByName.get(name);
      const special = addedToken?.special ?? false;
      if (!byteLevel) return { bytes: sentencePieceBytes(name), special };
      return { bytes: addedToken ? Buffer.from(name) : byteLevelBytes(name), special };
    };
    return new Vocabulary(spell, steps.some(stripsFirstSpace));
  }
}

function refuseLongRuns(text: string): void {
  for (let end = LONGEST_RUN; end <= text.length; end += LONGEST_RUN) {
    const stretch = text.slice(end - LONGEST_RUN, end);
    if (!/\p{White_Space}/u.test(stretch) || !NOT_BLANK.test(stretch)) {
      throw new PromptError(`The text has ${LONGEST_RUN} characters in a row with no white space, or nothing else.`);
    }
  }
}

/** DeepSeek's role markers, such as <｜User｜>, are not flagged as special. Markers such as <think> are content. */
function isControl({ special, content }: AddedToken): boolean {
  return special || /^<[|｜].+[|｜]>$/.test(content);
}

function isControlOrTag(token: AddedToken): boolean {
  return isControl(token) || FRAMING_TAG.test(token.content);
}

function anyOf(spellings: string[]): string {
  return spellings.map((spelling) => spelling.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|") || "(?!)";
}

/** <|a|> is looked for as |a|, because some templates put a parameter's name between angle brackets. */
function startOfAny(tokens: AddedToken[]): RegExp {
  const spellings = tokens.map(({ content }) => content.replace(/^<([|｜].+[|｜])>$/, "$1"));
  return new RegExp(`(?=${anyOf(spellings)}).`, "gsu");
}

/** The control tokens that match whatever comes before them: no added token can run into their opening bracket. */
function safeCuts(added: AddedToken[]): RegExp {
  const brackets = ["<", "["].filter((bracket) => added.every(({ content }) => !content.includes(bracket, 1)));
  const safe = added.filter((token) => isControl(token) && !token.lstrip && !token.single_word);
  return new RegExp(anyOf(safe.map(({ content }) => content).filter(([first]) => brackets.includes(first))), "g");
}

function stripsFirstSpace(step: DecoderDefinition): boolean {
  if (step.type === "Metaspace") return step.prepend_scheme !== "never" && step.add_prefix_space !== false;
  return step.type === "Strip";
}
