import { type Grammar, GrammarError } from "./grammar.js";
import { type LengthRange, StringCounter, TokenLengths } from "./string-lengths.js";
import { clearBit, endToken, hasBit, setBit, spellAllTokens, type TokenTable } from "./token-table.js";
import { translate } from "./translate.js";
import { type CompiledGrammar, type GrammarCompiler, type GrammarMatcher, loadXgrammar } from "./xgrammar.js";

export interface Compiled {
  handle: CompiledGrammar;
  counted: readonly LengthRange[];
}

export interface StopRules {
  minTokens: number;
  stopTokens: readonly number[];
}

/** One instance of xgrammar, for one vocabulary. What it compiles cannot leave its thread. */
export class Compiler {
  readonly #xgrammar = loadXgrammar((line) => {
    this.#complaint = /^\[FATAL\] \S+ (.*)/.exec(line)?.[1] ?? this.#complaint;
  });
  readonly #lengths: TokenLengths;
  readonly #compiler: Promise<GrammarCompiler>;
  #complaint: string | undefined;
  /** An abort unwinds nothing, so each one leaks memory and some of the instance's stack. */
  aborted = false;

  constructor(private readonly table: TokenTable) {
    const { TokenizerInfo, GrammarCompiler } = this.#xgrammar;
    // The binding takes bytes wherever it is typed as taking a string.
    const tokens = spellAllTokens(table) as unknown as string[];
    this.#compiler = TokenizerInfo.createTokenizerInfo(tokens, "raw", false, tokens.length, endToken(table)).then(
      (info) => GrammarCompiler.createGrammarCompiler(info, false),
    );
    this.#lengths = new TokenLengths(table);
  }

  async compile(grammar: Grammar): Promise<Compiled> {
    const { ebnf, root, counted, ebnfField } = translate(grammar, this.table.specialTokens);
    const compiler = await this.#compiler;
    this.#complaint = undefined;
    try {
      const parsed = await this.#xgrammar.Grammar.fromEBNF(ebnf, root);
      const handle = await compiler.compileGrammar(parsed);
      parsed.dispose();
      if (counted.length > 0) this.#lengths.prepare();
      return { handle, counted };
    } catch (error) {
      this.aborted = true;
      throw new GrammarError(`cannot be compiled: ${this.#complaint ?? (error as Error).message}`, ebnfField);
    }
  }

  /** The matcher outlives the grammar's disposal. */
  async match({ handle, counted }: Compiled, stops: StopRules): Promise<Matcher> {
    const matcher = await this.#xgrammar.GrammarMatcher.createGrammarMatcher(handle);
    const counter = counted.length > 0 ? new StringCounter(this.#lengths, counted) : undefined;
    return new Matcher(matcher, counter, endToken(this.table), stops);
  }
}

/** One reply's place in its grammar. Each token that it takes must come from the mask before. */
export class Matcher {
  #taken = 0;

  constructor(
    private readonly matcher: GrammarMatcher,
    private readonly counter: StringCounter | undefined,
    private readonly endToken: number,
    private readonly stops: StopRules,
  ) {}

  /** Otherwise the masks before tokens that are known already may be left out. */
  get needsEveryMask(): boolean {
    return this.counter !== undefined;
  }

  take(token: number): void {
    if (!this.matcher.acceptToken(token)) throw new Error(`The grammar does not allow token ${token} here`);
    this.counter?.take(token);
    this.#taken++;
  }

  /** Stop tokens are allowed where the grammar is complete, and before `minTokens` only if nothing else is. */
  async mask(): Promise<Int32Array> {
    const withVirtual = await this.matcher.getNextTokenBitmask();
    const probe = this.counter?.restrict(withVirtual);
    if (probe !== undefined) {
      this.matcher.acceptToken(probe);
      return this.mask();
    }
    const { minTokens, stopTokens } = this.stops;
    const mask = withVirtual.subarray(0, this.endToken / 32);
    for (const token of stopTokens) clearBit(mask, token);
    if (hasBit(withVirtual, this.endToken) && (this.#taken >= minTokens || mask.every((word) => word === 0))) {
      for (const token of stopTokens) setBit(mask, token);
    }
    return mask;
  }

  dispose(): void {
    this.matcher.dispose();
  }
}
