// A product's way through a block: tiles from memory to the ring, their sums to the finishing warp.
//
// A product is a grid of `rows` by `depths` tiles. Blocks take turns at its rows, and a stage holds 8 depths of one.
// Its locate(row, depth) gives that tile's row tile and depth tile in its `stack`, which is `stackDepths` deep.
#pragma once

#include "cuda/experts/streamed/parameters.cuh"

namespace octavo::cuda::experts::streamed {

// Where a lane finds four of a tile's 16 scales. Every kind has even steps of these four sorts.
class ScaleAddresses {
 public:
  __device__ explicit ScaleAddresses(const WeightScales& scales) : first_(scales.values.row<float>(0)) {
    const auto offsetOf = [&](int row, int depthTile) -> int {
      return scaledByDepth(scales) ? depthScaleAt(scales, row, depthTile) - first_ : row;
    };
    perRowTile_ = offsetOf(kTileRows, 0), perDepthTile_ = offsetOf(0, 1);
    perGroup_ = offsetOf(kRowGroup, 0), perRow_ = offsetOf(1, 0);
  }

  __device__ void copy(float (&target)[kTileRows], int rowTile, int depthTile) const {
    if (!first_) return;
    const float* source = first_ + size_t(rowTile) * perRowTile_ + depthTile * perDepthTile_;
#pragma unroll
    for (int i = 0; i < 4; i++)
      copyWord(sharedAddress(target + lane() % 4 + 4 * i),
               source + i / 2 * perGroup_ + (lane() % 4 + i % 2 * 4) * perRow_);
  }

 private:
  const float* const first_;
  int perRowTile_, perDepthTile_, perGroup_, perRow_;
};

template <typename Weight, bool kCarriesInputs>
class Pipeline {
  using Inputs = InputTile<Weight>;
  static constexpr int kWeightBytes = kTileBytesOf<Weight>;

 public:
  // The block must synchronise before it uses this.
  __device__ Pipeline(const Parameters& parameters, const ExpertStack& stack, Control& control)
      : parameters_(parameters), stack_(stack), control_(control) {
    if (threadIdx.x < parameters.stages) {
      control.full[threadIdx.x].initialize(kWarp + parameters.bulkCopies);
      control.empty[threadIdx.x].initialize(kMultipliers);
    }
    if (threadIdx.x < 2)
      control.partsFull[threadIdx.x].initialize(kMultipliers), control.partsEmpty[threadIdx.x].initialize(1);
  }

  __device__ uint8_t* end() const { return reinterpret_cast<uint8_t*>(&stage(parameters_.stages)); }

  // The feeders take turns at the stages. The first lap's weights do not wait for the previous kernel: lane s remembers
  // which inputs stage s still lacks.
  template <typename Product>
  __device__ void feed(const Product& product, int feeder) const {
    bool waited = !kCarriesInputs || !parameters_.bulkCopies;
    int owedDepth = 0, owedTiles = 0;
    const auto catchUp = [&] {
      awaitEarlierKernels();
      if (owedTiles > 0) copyInputs(lane(), owedDepth, owedTiles);
      waited = true;
    };
    RingCursor cursor;
    int turn = 0;
#pragma unroll 1
    for (int row = blockIdx.x; row < product.rows; row += gridDim.x) {
#pragma unroll 1
      for (int depth = 0; depth < product.depths; depth += kMultipliers, cursor.advance(parameters_.stages)) {
        if (!waited && cursor.parity) catchUp();
        if (turn++ % kFeeders != feeder) continue;
        const int tiles = min(kMultipliers, product.depths - depth);
        copyWeights(product, row, depth, tiles, cursor);
        if (!waited && lane() == cursor.stage) owedDepth = depth, owedTiles = tiles;
        if (kCarriesInputs && waited && (lane() == 0 || !parameters_.bulkCopies))
          copyInputs(cursor.stage, depth, tiles);
        control_.full[cursor.stage].arriveWhenCopiesLand();
        __syncwarp();
      }
    }
    if (!waited) catchUp();
  }

  // `inputs` are those that the ring does not carry.
  template <typename Product>
  __device__ void multiply(const Product& product, int warp, const uint8_t* inputs) const {
    RingCursor cursor, parts;
#pragma unroll 1
    for (int row = blockIdx.x; row < product.rows; row += gridDim.x, parts.advance(2)) {
      float sums[4] = {};
#pragma unroll 1
      for (int depth = 0; depth < product.depths; depth += kMultipliers, cursor.advance(parameters_.stages)) {
        const Stage<Weight>& landed = stage(cursor.stage);
        control_.full[cursor.stage].wait(cursor.parity);
        if (depth + warp < product.depths) {
          multiplyTile(landed, warp,
                       (kCarriesInputs ? landed.inputs : inputs + depth * inputBytes()) + warp * inputBytes(), sums);
        }
        arriveAsWarp(control_.empty[cursor.stage]);
      }
      control_.partsEmpty[parts.stage].wait(parts.parity ^ 1);
      control_.parts[parts.stage][warp][lane()] = {sums[0], sums[1], sums[2], sums[3]};
      arriveAsWarp(control_.partsFull[parts.stage]);
    }
  }

  // Calls prepare(row) while the row is multiplied, then finish(row, sums), with sums as multiplyAdd leaves them.
  template <typename Prepare, typename Finish>
  __device__ void collect(int rows, Prepare prepare, Finish finish) const {
    RingCursor parts;
#pragma unroll 1
    for (int row = blockIdx.x; row < rows; row += gridDim.x, parts.advance(2)) {
      prepare(row);
      control_.partsFull[parts.stage].wait(parts.parity);
      float sums[4] = {};
#pragma unroll
      for (int warp = 0; warp < kMultipliers; warp++) {
        const float4 part = control_.parts[parts.stage][warp][lane()];
        addScaled(sums, {part.x, part.y, part.z, part.w}, {Inputs::kUnboost, Inputs::kUnboost});
      }
      arriveAsWarp(control_.partsEmpty[parts.stage]);
      finish(row, sums);
    }
  }

 private:
  __device__ int inputBytes() const { return Inputs::bytes(parameters_.rows); }

  __device__ Stage<Weight>& stage(int index) const {
    const int bytes = sizeof(Stage<Weight>) + (kCarriesInputs ? kMultipliers * inputBytes() : 0);
    return *reinterpret_cast<Stage<Weight>*>(reinterpret_cast<uint8_t*>(&control_ + 1) + index * bytes);
  }

  __device__ static void arriveAsWarp(Barrier& barrier) {
    __syncwarp();
    if (lane() == 0) barrier.arrive();
  }

  // For `lanes` neighbouring lanes.
  __device__ static void copyChunks(void* target, const uint8_t* source, int bytes, int lanes) {
#pragma unroll 4
    for (int i = lane() % lanes * kChunkBytes; i < bytes; i += lanes * kChunkBytes) {
      copyOrZero(sharedAddress(target) + i, source + i);
    }
  }

  // Four lanes see to each tile. Tiles that are neighbours in the stack go in one bulk copy.
  template <typename Product>
  __device__ void copyWeights(const Product& product, int row, int depth, int tiles, RingCursor cursor) const {
    const int tile = min(lane() / 4, tiles - 1);
    const auto [rowTile, depthTile] = product.locate(row, depth + tile);
    const uint8_t* source = static_cast<const uint8_t*>(stack_.weight.data) +
                            (size_t(rowTile) * product.stackDepths + depthTile) * kWeightBytes;
    Stage<Weight>& target = stage(cursor.stage);
    Barrier& full = control_.full[cursor.stage];
    control_.empty[cursor.stage].wait(cursor.parity ^ 1);
    if (parameters_.bulkCopies) {
      if (lane() == 0) full.arriveExpecting(tiles * (kWeightBytes + (kCarriesInputs ? inputBytes() : 0)));
      if (lane() == 4 * tile && (tile == 0 || depthTile == 0)) {
        copyBulk(sharedAddress(target.weights[tile]), source,
                 min(tiles - tile, product.stackDepths - depthTile) * kWeightBytes, full, cachePolicy(true));
      }
    } else if (lane() / 4 < tiles) {
      copyChunks(target.weights[tile], source, kWeightBytes, 4);
    }
    if (lane() / 4 < tiles) scales_.copy(target.scales[tile], rowTile, depthTile);
  }

  __device__ void copyInputs(int index, int depth, int tiles) const {
    const uint8_t* source = parameters_.inner + depth * inputBytes();
    if (!parameters_.bulkCopies) return copyChunks(stage(index).inputs, source, tiles * inputBytes(), kWarp);
    copyBulk(sharedAddress(stage(index).inputs), source, tiles * inputBytes(), control_.full[index],
             cachePolicy(false));
  }

  __device__ void multiplyTile(const Stage<Weight>& landed, int warp, const uint8_t* inputs, float (&sums)[4]) const {
    using Tile = WeightTile<Weight>;
    Tile tile;
    tile.load(landed.weights[warp]);
    const int token = min(lane() / 4, parameters_.rows - 1);
    float parts[2][4] = {};  // two chains, to halve the latency
#pragma unroll
    for (int part = 0; part < Tile::kParts; part++) {
      auto chunk = *reinterpret_cast<const Chunk*>(inputs + Inputs::offsetOf(token, 4 * part + lane() % 4));
      Tile::arrange(chunk);
      tile.decode(part).multiplyAdd(parts[part % 2], chunk);
    }
    const float* scales = landed.scales[warp] + lane() / 4;
    const float2 factors = stack_.scales.values ? float2{scales[0], scales[kRowGroup]} : float2{1, 1};
    addScaled(sums, parts[0], factors), addScaled(sums, parts[1], factors);
  }

  const Parameters& parameters_;
  const ExpertStack& stack_;
  Control& control_;
  const ScaleAddresses scales_{stack_.scales};
};

}  // namespace octavo::cuda::experts::streamed
