// One warp's view of a weight tile, as bf16 operands of mma.sync: a small decoder for each type of weights.
//
// A dot product may visit K in any order, so a tile is multiplied in parts of 32 columns that suit its layout. For
// each part, lane l brings one chunk of 8 inputs of token l / 4.
#pragma once

#include "core/ops/linear.h"
#include "cuda/matrix_layout.cuh"

namespace octavo::cuda {

using Chunk = Run<uint32_t, 4>;

// What a lane holds of a part. Those of a widened tile are shrunk: see widenPair.
template <int kPairs>
struct PartPairs {
  uint32_t pairs[kPairs / 4][4];

  __device__ void restoreSize() {
#pragma unroll
    for (int i = 0; i < kPairs; i++) pairs[i / 4][i % 4] = unshrink(pairs[i / 4][i % 4]);
  }
};

// Lane l takes the (l % 4)th quarter of rows l / 4 and l / 4 + 8, and meets the same quarter of the inputs.
template <int kTileColumns>
struct QuarteredTile {
  static constexpr int kColumns = kTileColumns;
  static constexpr int kParts = kColumns / 32;

  struct Part : PartPairs<8> {
    // Pair i of the lane's 8 columns, in the tile's first or last 8 rows.
    __device__ uint32_t& pair(int half, int i) { return pairs[i / 2][i % 2 * 2 + half]; }

    __device__ void multiplyAdd(float (&sums)[4], const Chunk& inputs) const {
      cuda::multiplyAdd(sums, pairs[0], inputs[0], inputs[1]);
      cuda::multiplyAdd(sums, pairs[1], inputs[2], inputs[3]);
    }
  };

  // The chunk of inputs that the lane brings to a part; and for a chunk, 4 × its part + its lane % 4.
  __device__ static int chunkOf(int part, unsigned lane = threadIdx.x) { return lane % 4 * kParts + part; }
  __device__ static int placeOf(int chunk) { return chunk % kParts * 4 + chunk / kParts; }
  // Makes a chunk ready for Part::multiplyAdd. The whole warp must call.
  __device__ static void arrange(Chunk&) {}
};

template <typename Weight>
struct WeightTile : QuarteredTile<kTileRowBytes / sizeof(Weight)> {
  using Part = WeightTile::QuarteredTile::Part;
  static constexpr bool kWidened = sizeof(Weight) == 1;

  Chunk chunks[2][2];  // [row half][chunk]

  __device__ void load(const uint8_t* tile) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int offset = offsetInTile(lane / 4 + i / 2 * 8, (lane % 4 * 2 + i % 2) * kChunkBytes);
      chunks[i / 2][i % 2] = loadRun<4>(reinterpret_cast<const uint32_t*>(tile + offset));
    }
  }

  __device__ Part decode(int index) const {
    Part part;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int half = i % 2, pair = i / 2;
      if constexpr (kWidened) {
        const uint32_t codes = chunks[half][index / 2][index % 2 * 2 + pair / 2];
        part.pair(half, pair) = pair % 2 ? widenPair<2, 3>(codes) : widenPair<0, 1>(codes);
      } else {
        part.pair(half, pair) = chunks[half][index][pair];
      }
    }
    return part;
  }
};

// A code times its scale has 6 significant bits, so it is exact in bf16, even when shrunk.
template <>
struct WeightTile<Fp4> : QuarteredTile<kTileRowBytes> {
  static constexpr bool kWidened = true;

  Chunk codes[2];
  uint32_t scales;

  __device__ void load(const uint8_t* tile) {
    const auto& stored = *reinterpret_cast<const Fp4*>(tile);
    const int lane = threadIdx.x % kWarp;
    codes[0] = stored.codes[0][lane], codes[1] = stored.codes[1][lane], scales = stored.scales[lane];
  }

  __device__ Part decode(int index) const {
    Part part;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t both = multiplyPairs(half ? widenPair<2, 3>(scales) : widenPair<0, 1>(scales),
                                          packPair(kNibbleShrink, kNibbleShrink));
      const auto& pair = reinterpret_cast<const __nv_bfloat162&>(both);
      const __nv_bfloat162 scale = index / 2 ? __high2bfloat162(pair) : __low2bfloat162(pair);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t widened = widenNibbles(codes[half][index] >> i / 2 * 8, i % 2);
        part.pair(half, i) = multiplyPairs(widened, reinterpret_cast<const uint32_t&>(scale));
      }
    }
    return part;
  }

 private:
  static constexpr float kNibbleShrink = 0x1p126f;

  // Nibble 0 or 1 of each half, as value / kNibbleShrink. The product makes two copies: one puts the magnitude at the
  // foot of a bf16's exponent, and the other puts the sign in its place.
  __device__ static uint32_t widenNibbles(uint32_t word, int nibble) {
    return (word & 0x000f000f << 4 * nibble) * (0x1040 >> 4 * nibble) & 0x81c081c0;
  }
};

// A part is a group. Its codes times their scale would not be exact in bf16, so its products are scaled instead.
template <>
struct WeightTile<GroupedF8> : QuarteredTile<kTileRowBytes> {
  static constexpr bool kWidened = true;

  struct Part : QuarteredTile::Part {
    Run<float, 2> scales;

    __device__ void multiplyAdd(float (&sums)[4], const Chunk& inputs) const {
      float products[4] = {};
      QuarteredTile::Part::multiplyAdd(products, inputs);
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i] = fmaf(products[i], scales[i / 2], sums[i]);
    }
  };

  Run<uint32_t, 2> codes[kParts][2];  // [part][row half]
  Run<float, 2> scales[kParts];

  __device__ static int chunkOf(int part, unsigned lane = threadIdx.x) { return 4 * part + lane % 4; }
  __device__ static int placeOf(int chunk) { return chunk; }

  __device__ void load(const uint8_t* tile) {
    const int row = threadIdx.x % kWarp / 4, column = threadIdx.x % 4 * 8;
#pragma unroll
    for (int part = 0; part < kParts; part++) {
      const GroupedF8::Group& group = reinterpret_cast<const GroupedF8*>(tile)->groups[part];
      codes[part][0] = group.wordsAt<2>(row, column), codes[part][1] = group.wordsAt<2>(row + 8, column);
      scales[part] = group.scales[row];
    }
  }

  __device__ Part decode(int index) const {
    Part part;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int half = i % 2, pair = i / 2;
      const uint32_t word = codes[index][half][pair / 2];
      part.pair(half, pair) = pair % 2 ? widenPair<2, 3>(word) : widenPair<0, 1>(word);
    }
    part.scales = scales[index];
    return part;
  }
};

// mma.sp wants a lane's two groups of four columns 16 apart, where wgmma.sp has them side by side. So it is told that
// a part's even groups come first and its odd groups after, and the places and the inputs are put in that order.
template <>
struct WeightTile<SparseF8> {
  static constexpr int kColumns = kTileRowBytes;
  static constexpr int kParts = 4;
  static constexpr bool kWidened = true;

  struct Part : PartPairs<4> {
    uint32_t places;
    bool inLastLanes;  // which two lanes of four hold the places

    __device__ void multiplyAdd(float (&sums)[4], const Chunk& inputs) const {
      inLastLanes ? multiplyAddSparse<1>(sums, inputs) : multiplyAddSparse<0>(sums, inputs);
    }

    template <int kSelector>
    __device__ void multiplyAddSparse(float (&sums)[4], const Chunk& b) const {
      const auto& a = pairs[0];
      asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.bf16.bf16.f32"
          " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places),
            "n"(kSelector));
    }
  };

  uint32_t codes[2][kParts];   // [row half][part]
  Run<uint32_t, 2> places[2];  // [column half][row half]

  __device__ static int chunkOf(int part, unsigned lane = threadIdx.x) { return placeOf(4 * part + lane % 4); }
  __device__ static int placeOf(int chunk) { return (chunk & ~3) + chunk % 2 * 2 + chunk / 2 % 2; }

  // Each group of four inputs is split between two lanes.
  __device__ static void arrange(Chunk& inputs) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t received = __shfl_xor_sync(kAllLanes, odd ? inputs[i] : inputs[i + 1], 1);
      inputs[i] = odd ? received : inputs[i], inputs[i + 1] = odd ? inputs[i + 1] : received;
    }
  }

  __device__ void load(const uint8_t* tile) {
    const auto& stored = *reinterpret_cast<const SparseF8*>(tile);
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int part = 0; part < kParts; part++) codes[half][part] = stored.halves[half].codes[part][lane];
      places[half] = loadRun<2>(stored.halves[half].places + (lane & ~1));
    }
  }

  __device__ Part decode(int index) const {
    Part part;
    uint32_t groups[2];  // every other nibble, gathered in bytes 0 and 2
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t word = codes[half][index];
      part.pairs[0][half] = widenPair<0, 1>(word), part.pairs[0][half + 2] = widenPair<2, 3>(word);
      const uint32_t spread = places[index / 2][half] >> threadIdx.x % 2 * 4 & 0x0f0f0f0f;
      groups[half] = (spread | spread >> 4) ^ SparseF8::kFirstTwoPlaces;
    }
    part.places = __byte_perm(groups[0], groups[1], 0x6420);
    part.inLastLanes = index % 2;
    return part;
  }
};

// Block and vector scales change from one depth tile to the next.
OCTAVO_SHARED inline bool scaledByDepth(const WeightScales& scales) {
  return scales.granularity == WeightScales::block || scales.granularity == WeightScales::vector;
}

__device__ inline const float* depthScaleAt(const WeightScales& scales, int row, int depthTile) {
  return scales.granularity == WeightScales::vector ? scales.vectorsAt(row, depthTile)
                                                    : scales.values.row<float>(row / kRowGroup) + depthTile;
}

// Those of the lane's two rows.
__device__ inline float2 depthScalesOf(const WeightScales& scales, int rowTile, int depthTile) {
  const int row = rowTile * kTileRows + threadIdx.x % kWarp / 4;
  return {*depthScaleAt(scales, row, depthTile), *depthScaleAt(scales, row + kRowGroup, depthTile)};
}

__device__ inline void addScaled(float (&sums)[4], const float (&part)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] = fmaf(part[i], i < 2 ? scales.x : scales.y, sums[i]);
}

// A kernel's template arguments for a linear's weights: calls pick.operator()<Weight, kScaledByDepth>().
template <typename Pick>
auto pickForWeights(DType dtype, const WeightScales& scales, Pick pick) {
  return dtype == DType::bf16        ? pick.template operator()<bf16, false>()
         : dtype == DType::sparseF8  ? pick.template operator()<SparseF8, false>()
         : dtype == DType::fp4       ? pick.template operator()<Fp4, false>()
         : dtype == DType::groupedF8 ? pick.template operator()<GroupedF8, false>()
         : scaledByDepth(scales)     ? pick.template operator()<f8, true>()
                                     : pick.template operator()<f8, false>();
}

}  // namespace octavo::cuda
