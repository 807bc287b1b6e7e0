import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import type * as Xgrammar from "@mlc-ai/web-xgrammar";

export type { CompiledGrammar, GrammarCompiler, GrammarMatcher } from "@mlc-ai/web-xgrammar";

/**
 * The package is a CommonJS bundle that claims to be an ES module, so neither `import` nor `require` loads it.
 * When it fails it throws only "Aborted()", after printing the reason, which goes to `print`.
 */
export function loadXgrammar(print: (line: string) => void): typeof Xgrammar {
  const require = createRequire(import.meta.url);
  const path = require.resolve("@mlc-ai/web-xgrammar");
  const console = { log: print, warn: print, error: print };
  // As in a browser, it needs nothing but the WebAssembly that it embeds.
  const scope = { exports: {}, module: {}, require, __filename: path, console, window: {}, process: undefined };
  new Function(...Object.keys(scope), readFileSync(path, "utf8"))(...Object.values(scope));
  return scope.exports as typeof Xgrammar;
}
