import fc from "fast-check";
import { expect, test } from "vitest";
import { StopStrings } from "../../src/text/stop-strings.js";

test("holds only what could still become a stop string", () => {
  const stops = new StopStrings(["blues"], false);
  expect(["red b", "lu", "r bl", "ue"].map((text) => stops.push(text, true))).toEqual(["red ", "", "blur ", ""]);
  expect(stops.flush()).toBe("blue");
});

test("a stop string that was finished while unarmed never matches later", () => {
  const stops = new StopStrings(["b", "abc"], false);
  expect(stops.push("ab", false) + stops.push("x", true)).toBe("abx");
  expect(stops.matched).toBeUndefined();
});

test("any cutting of the text gives what a reading of one character at a time does", () => {
  const word = (minLength: number) => fc.string({ unit: fc.constantFrom("a", "b", "🦩"), minLength, maxLength: 4 });
  const property = fc.property(
    fc.array(word(0)),
    fc.array(word(1), { maxLength: 3 }),
    fc.boolean(),
    (cuts, stops, keep) => {
      let read = "";
      let match: string | undefined;
      for (const character of cuts.join("")) {
        read += character;
        match = stops.find((stop) => read.endsWith(stop));
        if (match) break;
      }
      const watcher = new StopStrings(stops, keep);
      const sent = cuts.map((text) => (watcher.matched ? "" : watcher.push(text, true)));
      expect(sent.join("") + watcher.flush()).toBe(match && !keep ? read.slice(0, -match.length) : read);
      expect(watcher.matched).toBe(match);
      for (const text of sent) expect(text).not.toMatch(/\p{Surrogate}/u);
    },
  );
  fc.assert(property, { seed: 3, numRuns: 2000 });
});
