import { expect, onTestFinished, test } from "vitest";
import { startServer } from "../support/server.js";

test("with no arguments, the default model in FP8 streams a sensible answer to the openai client", async () => {
  const { client, log, stop } = await startServer([]);
  onTestFinished(stop);
  expect(log()).toContain("quantised to FP8");

  const [{ id: model }] = (await client.models.list()).data;
  const messages = [{ role: "user" as const, content: "What is the capital of France? Answer in one sentence." }];
  const stream = client.chat.completions.stream({ model, messages, temperature: 0, max_tokens: 200 });
  const [{ message, finish_reason }] = (await stream.finalChatCompletion()).choices;
  expect(message.content).toMatch(/capital of France is Paris/);
  expect(finish_reason).toBe("stop");

  const followUp = await client.chat.completions.create({
    model,
    messages: [
      ...messages,
      { role: "assistant", content: message.content },
      { role: "user", content: "What is the capital of Italy?" },
    ],
    temperature: 0,
    max_tokens: 40,
  });
  expect(followUp.choices[0].message.content).toContain("Rome");
  expect(followUp.usage?.prompt_tokens_details?.cached_tokens).toBeGreaterThan(0);
});
