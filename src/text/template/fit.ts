/** Rewrites a conversation only where its template would refuse it, or silently leave part of it out. */

import type { ToolFormat } from "../tools/formats.js";
import { toJson, toValue } from "./jinja.js";
import { str } from "./python.js";
import type { Traits, Turn, TurnCall } from "./traits.js";

export function fitTurns(given: Turn[], tools: unknown[], traits: Traits, format: ToolFormat): Turn[] {
  let turns = tools.length > 0 && !traits.tools ? describeTools(given, tools, format) : given;
  if (!traits.parallelCalls) turns = oneCallAtATime(turns);

  const fitted: Turn[] = [];
  let lastWasRecast = false;
  for (const original of turns) {
    const last = fitted.at(-1);
    const turn = fitTurn(original, fitted, traits, format);
    const wasRecast = turn.role !== original.role;
    if (last && mustMerge(last, turn, traits, wasRecast || lastWasRecast)) {
      fitted[fitted.length - 1] = merge(last, turn);
    } else {
      fitted.push(turn);
    }
    lastWasRecast = wasRecast;
  }
  return traits.calls?.nullContent
    ? fitted.map((turn) => (turn.tool_calls ? { ...turn, content: null } : turn))
    : fitted;
}

function fitTurn(turn: Turn, earlier: Turn[], traits: Traits, format: ToolFormat): Turn {
  const { role, content, tool_calls: calls } = turn;
  if (calls && !traits.calls) return callsAsContent(turn, calls, format);
  if (role === "tool" && !traits.tools && !traits.calls) {
    return { role: "user", content: `<tool_response>\n${content}\n</tool_response>` };
  }
  if (role !== "system") return turn;
  const fits = traits.system && (traits.laterSystem || earlier.every((other) => other.role === "system"));
  return fits ? turn : { role: "user", content };
}

function mustMerge(last: Turn, turn: Turn, traits: Traits, eitherWasRecast: boolean): boolean {
  // Templates that insist on alternating roles count a tool's result on the user's side.
  if (last.role === "tool") return turn.role === "user" && !traits.repeatedRoles;
  if (last.role !== turn.role || last.tool_calls) return false;
  return turn.role === "system" ? !traits.laterSystem : eitherWasRecast || !traits.repeatedRoles;
}

/** The earlier turn keeps its role, name and call id. It never has calls of its own. */
function merge(last: Turn, turn: Turn): Turn {
  const reasoning = join(last.reasoning ?? null, turn.reasoning ?? null) || undefined;
  const content = join(last.content, turn.content);
  return { ...last, content, reasoning, reasoning_content: reasoning, tool_calls: turn.tool_calls };
}

/** Not Array.join, which would copy the whole text again for each message that is merged into it. */
function join(first: string | null, second: string | null): string {
  return first && second ? `${first}\n\n${second}` : first || second || "";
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
