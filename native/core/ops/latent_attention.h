// Mirrors src/program/ops/latent-attention.ts.
#pragma once

#include "core/ops/attention.h"

namespace octavo {

constexpr int kLatentSizeMultiple = 16;

struct LatentAttentionOp {
  static constexpr const char* kName = "latentAttention";
  Tensor queries;
  Tensor compressed;
  int heads;
  int keySize;
  int ropeSize;
  int valueSize;
  Norm latentNorm;
  Rope rope;
  Matrix expansion;
  float scale;
  Tensor cache;
  int blockSize;
  float cacheScale;
  bool drafts;
  Tensor output;

  OCTAVO_SHARED int latentSize() const { return expansion.columns; }
};

}  // namespace octavo
