// What the kernels of the grouped path hand to each other.
//
// Each pick that the op holds gets a slot. A member's slots are consecutive and start on a multiple of 8. The order of
// members, and of a member's slots, varies from run to run, which no result depends on.
#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/experts/routing.cuh"
#include "cuda/matrix_layout.cuh"

namespace octavo::cuda::experts {

constexpr int kSlotMultiple = 8;
constexpr int kBatchMultiple = 32;
// The weight rows that a block multiplies at once.
constexpr int kBlockRows = kExpertRowMultiple;

// Some of one member's slots, which a block multiplies at once.
struct alignas(16) Batch {
  int member, firstSlot, slots;
  int alone;  // the member has no other batch
};

struct Totals {
  int batches, slots;
};

struct PlacedPick {
  Pick pick;
  int rank;  // among its member's picks
};

// On the device, so that no launch depends on the routing.
struct Plan {
  Totals* totals;
  int* firstSlots;  // of each member
  Batch* batches;
  PlacedPick* picks;  // [row][pick]
  int batchSlots;     // the most that a batch has: a multiple of kBatchMultiple
};

// A row for each slot, cut into slabs of 64 or 128 bytes and swizzled as wgmma and OutputTile have them. So a batch's
// part of a slab is one run of bytes, which is copied as it is.
struct Slabs {
  uint8_t* data;
  int slots;
  int rowBytes;

  __device__ uint8_t* run(unsigned slab, unsigned slot) const {
    return data + size_t(slab * slots + slot) * unsigned(rowBytes);
  }

  // How far apart two bytes of a slot lie, if `bytes` is a multiple of a slab's.
  __device__ size_t distance(unsigned bytes) const { return size_t(bytes) * unsigned(slots); }

  __device__ uint8_t* at(unsigned slot, unsigned byte) const {
    const int offset = slot % kSlotMultiple * rowBytes + (byte & rowBytes - 1);
    return run(byte >> (rowBytes == kTileRowBytes ? 7 : 6), slot - slot % kSlotMultiple) +
           (offset ^ (offset >> 3 & rowBytes - kChunkBytes));
  }
};

// What a product multiplies: bf16, or f8 with a scale for each slot. Zeros pad the rows to whole depth tiles.
struct SlotInputs {
  Slabs slabs;
  float* scales;
  int columns;
  bool forFp4 = false;  // each depth tile is in the order that FP4's decoder wants

  __device__ int valueBytes() const { return scales ? sizeof(f8) : sizeof(bf16); }
};

// outputs = inputs · weightsᵀ in bf16, each batch with its member's rows of the stack. A gated product gives
// silu(gate) · up.
struct GroupedProduct {
  ExpertStack stack;
  int expertRows;
  bool gated;
  Plan plan;
  SlotInputs inputs;
  Slabs outputs;  // a slab for every 64 weight rows

  OCTAVO_SHARED int rowBlocks() const { return expertRows / kBlockRows; }
};

using ProductLaunch = std::function<void(const GroupedProduct&, int mostBatches)>;

// Hopper. The inputs are bf16 for bf16 weights and f8 for all others, and a batch has at most kWidestBatch slots.
ProductLaunch compileWarpgroupProduct(Context& context, const ExpertStack& stack, bool gated);
constexpr int kWidestBatch = 256;

// Any card and any weights. The inputs are bf16, and a batch has at most kNarrowBatch slots.
ProductLaunch compileGenericProduct(Context& context, const ExpertStack& stack);
constexpr int kNarrowBatch = 64;

}  // namespace octavo::cuda::experts
