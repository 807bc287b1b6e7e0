import { describe } from "vitest";
import { ON_CPU } from "../e2e/helpers.js";
import { testServedDrafters } from "./served.js";

describe("one rank", () => testServedDrafters(ON_CPU));
describe("two ranks", () => testServedDrafters([...ON_CPU, "--tensor-parallel-size", "2"]));
