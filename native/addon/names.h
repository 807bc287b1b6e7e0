// TypeScript's names for the types and ops of core/ops.h, in the same order.
#pragma once

namespace octavo {

inline constexpr const char* kDTypeNames[] = {"f32", "f16", "bf16", "f8", "i32"};
inline constexpr const char* kOpNames[] = {"pack",      "embed",     "linear", "attention", "selectOutputs",
                                           "allReduce", "allGather", "sample", "addBias"};

}  // namespace octavo
