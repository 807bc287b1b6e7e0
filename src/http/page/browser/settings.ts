import type { Message } from "./api.js";
import { find } from "./dom.js";

const panel = find<HTMLFormElement>("settings");
const toggle = find("toggle-settings");
const system = find<HTMLTextAreaElement>("system");
export const keyField = find<HTMLInputElement>("api-key");

/** Settings, the key included, last as long as the tab. */
export function setUpSettings(): void {
  showSettings(matchMedia("(min-width: 60rem)").matches);
  toggle.addEventListener("click", () => showSettings(toggle.ariaExpanded !== "true"));
  try {
    for (const field of panel.querySelectorAll<HTMLInputElement>("input, textarea, select")) {
      field.value = sessionStorage.getItem(field.id) ?? field.value;
      field.addEventListener("input", () => sessionStorage.setItem(field.id, field.value));
    }
  } catch {
    // A browser that blocks site data refuses the storage; the settings then last until a reload.
  }
}

export function showSettings(shown: boolean): void {
  panel.hidden = !shown;
  toggle.ariaExpanded = String(shown);
}

/** Points at the first wrong field, if there is one. */
export function checkSettings(): boolean {
  if (!panel.checkValidity()) showSettings(true);
  return panel.reportValidity();
}

/** Number fields have the API's names as ids. An empty one is left to the server's default. */
export function requestBody(conversation: Message[]): object {
  const numbers = [...panel.querySelectorAll<HTMLInputElement>("input[type=number]")].filter(({ value }) => value);
  return {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...conversation] : conversation,
    ...Object.fromEntries(numbers.map(({ id, valueAsNumber }) => [id, valueAsNumber])),
  };
}
