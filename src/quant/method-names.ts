/** What vLLM's `--quantization` calls the formats that Octavo reads. Only `fp8` can also be made while loading. */
export const METHOD_NAMES = ["fp8", "compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp4", "mxfp4"] as const;
export type MethodName = (typeof METHOD_NAMES)[number];
