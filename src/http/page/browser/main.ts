import { fetchModelName, KeyRefused, type Message, streamChat } from "./api.js";
import { find } from "./dom.js";
import { checkSettings, keyField, requestBody, setUpSettings, showSettings } from "./settings.js";
import { Turn } from "./turn.js";

/** A reader who is further than this from the end has scrolled away, and is left there. */
const FOLLOW_PIXELS = 40;

const scroller = find("scroller");
const transcript = find("transcript");
const composer = find<HTMLFormElement>("composer");
const draft = find<HTMLTextAreaElement>("draft");
const problem = find("problem");

let history: Message[] = [];
let running: AbortController | undefined;
let frame = 0;

async function send(): Promise<void> {
  if (running || draft.value.trim() === "" || !checkSettings()) return;
  const turn = new Turn(draft.value);
  const body = requestBody([...history, turn.messages[0]]);
  const controller = new AbortController();
  setRunning(controller);
  draft.value = "";
  problem.textContent = "";
  transcript.append(turn.element);
  scroller.scrollTop = scroller.scrollHeight;

  let ending: string | undefined;
  try {
    for await (const progress of streamChat(body, keyField.value.trim(), controller.signal)) {
      turn.add(progress);
      drawSoon(turn);
    }
  } catch (error) {
    ending = controller.signal.aborted ? "stopped" : "interrupted";
    if (!controller.signal.aborted) report(error as Error);
  }
  setRunning(undefined);
  // A new chat may have begun meanwhile.
  if (turn.element.isConnected) settle(turn, ending);
}

/** A question that got no reply at all goes back to the message box. */
function settle(turn: Turn, ending: string | undefined): void {
  if (ending && turn.isEmpty) {
    turn.element.remove();
    draft.value = [turn.question, draft.value].filter(Boolean).join("\n");
    return;
  }
  history.push(...turn.messages);
  keepingEndInView(() => {
    turn.end(ending);
    turn.draw();
  });
}

/** Tokens can come far faster than a screen refreshes. */
function drawSoon(turn: Turn): void {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => keepingEndInView(() => turn.draw()));
}

function keepingEndInView(change: () => void): void {
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function setRunning(controller: AbortController | undefined): void {
  running = controller;
  const hadFocus = composer.contains(document.activeElement);
  find("send").hidden = running !== undefined;
  find("stop").hidden = running === undefined;
  if (hadFocus) draft.focus();
}

function report(error: Error): void {
  keepingEndInView(() => problem.replaceChildren(error.message));
  if (!(error instanceof KeyRefused)) return;
  showSettings(true);
  // The answer to a key check can come while the user is typing a message.
  if (draft.value === "" && (running || keyField.value === "")) keyField.focus();
}

async function connect(): Promise<void> {
  if (!keyField.reportValidity()) return;
  try {
    find("model").textContent = await fetchModelName(keyField.value.trim());
    problem.textContent = "";
  } catch (error) {
    report(error as Error);
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  void send();
});
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
find("stop").addEventListener("click", () => running?.abort());
find("new-chat").addEventListener("click", () => {
  running?.abort();
  history = [];
  transcript.replaceChildren();
  problem.textContent = "";
  draft.focus();
});
keyField.addEventListener("change", connect);

setUpSettings();
draft.focus();
void connect();
