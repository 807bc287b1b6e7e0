// Which tiles a block takes, and which part of their K. A division here would delay a block's first copy, so the host
// does most of them.
#pragma once

#include "cuda/linear/warpgroup/shape.cuh"

namespace octavo::cuda {

class BlockWork {
 public:
  __device__ BlockWork(const WarpgroupParameters& parameters, TileShape shape)
      : split(parameters.splits > 1 ? rankInCluster() : 0),
        sharer(parameters.sharers > 1 ? rankInCluster() : 0),
        depths{parameters.depthBounds[split], parameters.depthBounds[split + 1]},
        parameters_(parameters),
        tileRows_(shape.rows()) {}

  // Tokens vary fastest, within bands that L2 keeps while the weights go by.
  template <typename Visit>
  __device__ void forEachTile(Visit visit) const {
    const int spans = parameters_.weightSpans, tokenTiles = parameters_.tokenTiles, band = parameters_.bandTiles;
#pragma unroll 1
    for (int index = clusterIndex(); index < spans * tokenTiles; index += parameters_.clusters) {
      int span = index, tokenTile = 0;
      if (tokenTiles > 1) {
        const int bandStart = index / (band * spans) * band, inBand = index - bandStart * spans;
        const int width = min(band, tokenTiles - bandStart);
        span = inBand / width, tokenTile = bandStart + inBand % width;
      }
      visit(Tile{(span * parameters_.sharers + sharer) * tileRows_, tokenTile * parameters_.tileTokens,
                 index + parameters_.clusters >= spans * tokenTiles});
    }
  }

  const int split, sharer;
  const DepthRange depths;

 private:
  __device__ static int clusterIndex() {
    int index = 0;
    HOPPER_ASM("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
  }

  __device__ static int rankInCluster() {
    int rank = 0;
    HOPPER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
  }

  const WarpgroupParameters& parameters_;
  const int tileRows_;
};

}  // namespace octavo::cuda
