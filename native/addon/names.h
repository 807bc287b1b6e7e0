// TypeScript's names for the enums of core/tensor.h, in the same order.
#pragma once

namespace octavo {

inline constexpr const char* kDTypeNames[] = {"f32", "f16", "bf16", "f8", "i32", "u8", "sparseF8", "fp4", "groupedF8"};
inline constexpr const char* kExtents[] = {"tokens", "outputs"};
// The enums of these start with `none`, which TypeScript says by leaving the field out.
inline constexpr const char* kNormKinds[] = {"rms", "layer"};
inline constexpr const char* kActivations[] = {"silu", "gelu", "geluTanh", "relu"};

}  // namespace octavo
