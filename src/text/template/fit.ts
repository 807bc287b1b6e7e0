/** Rewrites a conversation only where its template would refuse it, or silently leave part of it out. */

import type { ToolFormat } from "../tools/formats.js";
import { toJson, toValue } from "./jinja.js";
import { str } from "./python.js";
import type { Traits, Turn, TurnCall } from "./traits.js";

export function fitTurns(given: Turn[], tools: unknown[], traits: Traits, format: ToolFormat): Turn[] {
  let turns = tools.length > 0 && !traits.tools ? describeTools(given, tools, format) : given;
  if (!traits.parallelCalls) turns = oneCallAtATime(turns);
  const knowsResults = traits.tools || traits.calls !== undefined;

  const fitted: Turn[] = [];
  let lastWasRecast = false;
  for (let turn of turns) {
    const last = fitted.at(-1);
    const opensPrompt = fitted.length === 0 || (fitted.length === 1 && last?.role === "system");
    const misplaced = turn.role === "system" && (!traits.system || (last !== undefined && !traits.laterSystem));
    const recast = misplaced || (turn.role === "tool" && !knowsResults);
    if (turn.tool_calls && !traits.calls) turn = callsAsContent(turn, turn.tool_calls, format);
    else if (misplaced && !(traits.system && opensPrompt)) turn = { role: "user", content: turn.content };
    else if (recast && !misplaced)
      turn = { role: "user", content: `<tool_response>\n${turn.content}\n</tool_response>` };

    // Templates that insist on alternating roles count a tool's result on the user's side.
    const repeats = last?.role === turn.role ? turn.role !== "tool" : last?.role === "tool" && turn.role === "user";
    const joins = !traits.repeatedRoles || ((recast || lastWasRecast) && last?.role === turn.role);
    if (last && repeats && joins && !last.tool_calls) {
      fitted[fitted.length - 1] = { ...last, ...turn, role: last.role, content: join(last.content, turn.content) };
    } else {
      fitted.push(turn);
    }
    lastWasRecast = recast && turn.role === "user";
  }
  if (!traits.calls?.nullContent) return fitted;
  return fitted.map((turn) => (turn.tool_calls ? { ...turn, content: null } : turn));
}

function join(...paragraphs: (string | null)[]): string {
  return paragraphs.filter(Boolean).join("\n\n");
}

function describeTools(turns: Turn[], tools: unknown[], format: ToolFormat): Turn[] {
  const example = writeCalls([{ name: "NAME", arguments: new Map([["PARAMETER", "VALUE"]]) }], format);
  const listing = `You can call these tools:\n${tools.map(toJson).join("\n")}`;
  const description = join(listing, `To call a tool, answer in this form:\n${example}`);
  const [first, ...rest] = turns;
  if (first.role !== "system") return [{ role: "system", content: description }, ...turns];
  return [{ ...first, content: join(first.content, description) }, ...rest];
}

/** Follows each call with its own result. */
function oneCallAtATime(turns: Turn[]): Turn[] {
  const split: Turn[] = [];
  for (let at = 0; at < turns.length; ) {
    const turn = turns[at++];
    if (!turn.tool_calls) {
      split.push(turn);
      continue;
    }
    const results: Turn[] = [];
    while (turns[at]?.role === "tool") results.push(turns[at++]);
    for (const [index, call] of turn.tool_calls.entries()) {
      split.push({ ...(index === 0 ? turn : { role: turn.role, content: "" }), tool_calls: [call] });
      const answer = results.findIndex((result) => result.tool_call_id === call.id);
      split.push(...results.splice(Math.max(answer, 0), 1));
    }
    split.push(...results);
  }
  return split;
}

function callsAsContent(turn: Turn, calls: TurnCall[], format: ToolFormat): Turn {
  const written = writeCalls(
    calls.map((call) => call.function),
    format,
  );
  return { ...turn, tool_calls: undefined, content: join(turn.content, written) };
}

function writeCalls(calls: TurnCall["function"][], { layout, xmlArguments }: ToolFormat): string {
  const written = calls.map(({ name, arguments: given }) => {
    const spelled = xmlArguments && given instanceof Map ? writeParameters(given) : spell(given);
    return layout.before(name) + spelled + layout.after;
  });
  return layout.open + written.join(layout.between ?? "\n") + layout.close;
}

function writeParameters(given: Map<string, unknown>): string {
  return [...given].map(([key, value]) => `<parameter=${key}>\n${spell(value)}\n</parameter>`).join("\n");
}

function spell(value: unknown): string {
  return typeof value === "object" ? toJson(value) : str(toValue(value));
}
