// Chooses the wgmma kernel's tile, and how blocks cooperate, for a linear's shape.
#pragma once

#include <cmath>
#include <span>

#include "cuda/linear/warpgroup/variants.h"
#include "cuda/linear/weight_tile.cuh"

namespace octavo::cuda {

// The fields mean what they do in WarpgroupParameters.
struct Choice {
  const WarpgroupVariant* variant = nullptr;
  int splits, sharers;
  int weightSpans, tokenTiles, tileTokens;
  int waves, clusters;

  int blocks() const { return clusters * splits * sharers; }
};

class Chooser {
 public:
  Chooser(const Context& context, const LinearOp& op, int rows) : context_(context), op_(op), rows_(rows) {}

  // With any number of splits, if `fixedSplits` is 0.
  Choice choose(std::span<const WarpgroupVariant> variants, int fixedSplits) const {
    Choice best;
    double least = INFINITY;
    for (const WarpgroupVariant& variant : variants) {
      for (const auto [splits, sharers] : {std::pair{1, 1}, {1, 2}, {2, 1}, {3, 1}, {kMaxSplits, 1}}) {
        const Choice choice = arrange(variant, splits, sharers);
        if ((fixedSplits > 0 && splits != fixedSplits) || !fits(choice)) continue;
        if (const double time = nanoseconds(choice); time < least) best = choice, least = time;
      }
    }
    return best;
  }

 private:
  Choice arrange(const WarpgroupVariant& variant, int splits, int sharers) const {
    const TileShape shape = variant.shape;
    const int spans = ceilDivide(op_.weight.rows, shape.rows() * sharers), tokenTiles = ceilDivide(rows_, shape.tokens);
    // Each sharer's copy must start on a run of 8 tokens.
    const int tileTokens = roundUp(ceilDivide(rows_, tokenTiles), 8 * sharers);
    // Multiprocessors come in groups of 16 or 18, so larger clusters leave some unused.
    const int clusterSize = splits * sharers, usable = context_.multiprocessors - (clusterSize > 2 ? 12 : 0);
    const int tiles = spans * tokenTiles, waves = ceilDivide(tiles, std::max(usable / clusterSize, 1));
    return {&variant,   splits,     sharers, spans,
            tokenTiles, tileTokens, waves,   splits > 1 ? tiles : ceilDivide(tiles, waves)};
  }

  bool fits(const Choice& choice) const {
    if (choice.splits == 1) return true;
    const TileShape shape = choice.variant->shape;
    return (choice.waves == 1 || context_.deterministic) && depthTiles_ >= choice.splits &&
           shape.stagesForParts(choice.splits) <= shape.stagesIn(context_.sharedBytesPerBlock, op_, false);
  }

  // What the consumers take over one depth tile.
  double productNanoseconds(TileShape shape) const {
    const int area = shape.groups * shape.tokens;
    if (scaledByDepth(op_.scales)) return 130 + 0.95 * area;
    if (op_.weight.dtype == DType::groupedF8) return 510 + shape.tokens + 0.6 * area;
    if (op_.weight.dtype == DType::sparseF8) return (shape.groups == 1 ? 195 : 105) + 0.5 * area;
    if (op_.weight.dtype == DType::fp4) return 120 + 87 * shape.groups + 0.5 * area;
    return std::max(130.0, 1.12 * area);
  }

  // Fitted to a sweep of every choice on an H100, and good only for ranking them. Its pick averages 2% off the best.
  double nanoseconds(const Choice& choice) const {
    const TileShape shape = choice.variant->shape;
    const double inputBytes = choice.tileTokens * kTileRowBytes, epilogue = 3.0 * shape.tokens;
    const double stage = std::max(productNanoseconds(shape), (shape.weightBytes() + inputBytes) / 150);
    const double block = choice.waves * (ceilDivide(depthTiles_, choice.splits) * stage + epilogue);
    const double spanStages = double(choice.weightSpans) * choice.tokenTiles * depthTiles_;
    const double cache = spanStages * (choice.sharers * shape.weightBytes() + inputBytes) / 8500;
    const double weightBytes = double(op_.weight.rows / kTileRows) * depthTiles_ * shape.tileBytes;
    const double memory = weightBytes / (choice.tokenTiles > 1 ? 2830 : 3000) + epilogue;
    const double gathering = 11.0 * shape.groups * shape.tokens * (choice.splits - 1) / choice.splits;
    const auto cube = [](double time) { return time * time * time; };
    return std::cbrt(cube(block) + cube(cache) + cube(memory)) + gathering;
  }

  const Context& context_;
  const LinearOp& op_;
  const int rows_, depthTiles_ = tilesAlongK(op_.weight.dtype, op_.weight.columns);
};

}  // namespace octavo::cuda
