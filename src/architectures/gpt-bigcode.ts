import type { Config } from "../checkpoint/config.js";
import { type HeadShape, type QueryKeyValue, stackedHeads } from "../layers/attention.js";
import type { StoredLinear } from "../quant/stored-linear.js";
import type { Architecture, Families } from "./architecture.js";
import { gptFamily } from "./gpt2.js";

/** Each head's query, key and value, then the next head's. */
function interleavedHeads(source: StoredLinear, { headSize }: HeadShape): QueryKeyValue {
  const pitch = 3 * headSize;
  return [
    { source, pitch },
    { source, pitch, firstRow: headSize },
    { source, pitch, firstRow: 2 * headSize },
  ];
}

function gptBigCode(config: Config): Architecture {
  const multiQuery = config.flag("multi_query", true);
  return gptFamily(config, { transposed: false, multiQuery, findHeads: multiQuery ? stackedHeads : interleavedHeads });
}

export const FAMILIES: Families = { gpt_bigcode: gptBigCode };
