import { expect } from "vitest";

/** Fetches the chat page and everything that it links to or imports. */
export async function expectWholePage(serverUrl: string) {
  const urls = new Set([`${serverUrl}/`]);
  for (const url of urls) {
    const response = await fetch(url);
    expect(response.status, url).toBe(200);
    for (const [, path] of (await response.text()).matchAll(/(?:src=|href=|from )"((?:page|\.)\/[^"]+)"/g)) {
      urls.add(new URL(path, url).href);
    }
  }
  expect([...urls]).toEqual(expect.arrayContaining([`${serverUrl}/page/style.css`, `${serverUrl}/page/marked.js`]));
}
