// One pass of the expanded form: some sequences, whose keys lie end to end in scratch memory, and some of the heads.
#pragma once

#include "cuda/latent/kernels.h"

namespace octavo::cuda::latent {

constexpr int kPassSequences = 64;
// Of queries and of keys. Each sequence's keys are padded with zeros to whole tiles.
constexpr int kExpandedTile = 128;

struct ExpandedSequence {
  int firstRow, rows, position, blocks;
  int firstKey;
};

struct ExpandedPass {
  Tensor tokens;    // [keys, kTokenSize], in natural order
  Tensor expanded;  // [keys, heads · kExpandedSize]
  int firstHead, heads;
  int count;
  ExpandedSequence sequences[kPassSequences];
};

std::function<void(const ExpandedPass&)> compileExpandedAttention(Context& context, const LatentAttentionOp& op);

}  // namespace octavo::cuda::latent
