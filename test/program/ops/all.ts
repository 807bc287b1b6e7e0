import { defineAttentionCases } from "./attention.js";
import { defineDeltaCases } from "./delta.js";
import { defineDraftCases } from "./draft.js";
import { defineExpertsCases } from "./experts.js";
import { defineLatentCases } from "./latent.js";
import { defineLinearCases } from "./linear.js";
import { defineLookupCases } from "./lookup.js";
import { definePackCases } from "./pack.js";
import { defineRouterCases } from "./routers.js";
import { defineSampleCases } from "./sample.js";
import { caseDefiner, type Target } from "./targets.js";
import { defineVectorCases } from "./vector-fp8.js";

/** The one table of op cases. A test's name ends with its target, so `-t` can pick an op, a shape or a target. */
export function defineOpTests(targets: readonly Target[]) {
  const define = caseDefiner(targets);
  definePackCases(define);
  defineVectorCases(define);
  defineLookupCases(define);
  defineLinearCases(define);
  defineExpertsCases(define);
  defineRouterCases(define);
  defineAttentionCases(define);
  defineLatentCases(define);
  defineDeltaCases(define);
  defineSampleCases(define);
  defineDraftCases(define);
}
