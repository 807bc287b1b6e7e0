import fc from "fast-check";
import { expect, test } from "vitest";
import { LazyList, writeJson } from "../../src/http/json-writer.js";
import { finish } from "../text/folders.js";

test("it writes what JSON.stringify does", () => {
  const property = fc.property(fc.jsonValue(), (value) => {
    const reply = { absent: undefined, value, lists: [{ empty: new LazyList([], String) }, undefined] };
    expect(finish(writeJson(reply))).toBe(JSON.stringify(reply));
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test("a long list is spelled a little at a time", () => {
  let spelled = 0;
  const reply = {
    choices: [{ list: new LazyList([...Array(1000).keys()], (item) => ({ item, known: ++spelled > 0 })) }],
  };
  writeJson(reply).next();
  expect(spelled).toBeLessThan(100);
  expect(finish(writeJson(reply))).toBe(JSON.stringify(reply));
});
