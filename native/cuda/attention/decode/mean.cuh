// A thread's share of the weighted mean of values for a tile of queries, before its division.
#pragma once

#include "cuda/attention/decode/parameters.cuh"
#include "cuda/attention/softmax.cuh"

namespace octavo::cuda::decode {

// Sums are as tensor cores leave them, with dimensions for rows and queries for columns.
// Roundings are spelt out, so that every copy of this code gives the same bits.
template <typename S>
struct alignas(16) Mean {
  static constexpr int kStoredChunks = S::kRuns * kAttenders + 4;

  float sums[S::kRuns][4];
  float largest[2];  // score, in powers of two. Weights are relative to it.
  float totals[2];

  __device__ static Mean empty() { return {{}, {kNoScore, kNoScore}, {}}; }

  __device__ void raise(int column, float score) {
    const float raised = fmaxf(largest[column], score), decay = fastExp2(largest[column] - raised);
    largest[column] = raised;
    totals[column] = __fmul_rn(totals[column], decay);
#pragma unroll
    for (int i = 0; i < 2 * S::kRuns; i++) {
      float& sum = sums[i / 2][i % 2 * 2 + column];
      sum = __fmul_rn(sum, decay);
    }
  }

  // Adding a mean of no keys changes no bit.
  __device__ void add(const Mean& other) {
#pragma unroll
    for (int column = 0; column < 2; column++) {
      raise(column, other.largest[column]);
      const float weight = fastExp2(other.largest[column] - largest[column]);
      totals[column] = fmaf(other.totals[column], weight, totals[column]);
#pragma unroll
      for (int i = 0; i < 2 * S::kRuns; i++) {
        float& sum = sums[i / 2][i % 2 * 2 + column];
        sum = fmaf(other.sums[i / 2][i % 2 * 2 + column], weight, sum);
      }
    }
  }

  // For the same thread of another block.
  __device__ void store(float4* target) const {
#pragma unroll
    for (int run = 0; run < S::kRuns; run++) {
      target[run * kAttenders + threadIdx.x] = {sums[run][0], sums[run][1], sums[run][2], sums[run][3]};
    }
    if (threadIdx.x < 4) target[S::kRuns * kAttenders + threadIdx.x] = {largest[0], largest[1], totals[0], totals[1]};
  }

  __device__ void load(const float4* source) {
#pragma unroll
    for (int run = 0; run < S::kRuns; run++) {
      const float4 chunk = __ldcg(source + run * kAttenders + threadIdx.x);
      memcpy(sums[run], &chunk, sizeof(chunk));
    }
    const float4 chunk = __ldcg(source + S::kRuns * kAttenders + threadIdx.x % 4);
    largest[0] = chunk.x, largest[1] = chunk.y, totals[0] = chunk.z, totals[1] = chunk.w;
  }

  __device__ void write(const Parameters& parameters, const Control& control, const Task& task, unsigned thread,
                        int tile) const {
    const AttentionOp& op = parameters.op;
    // The two rows of a lane are eight dimensions apart, or neighbours where they came from one pair of f8.
    const int first = 16 * S::kRuns * (thread / kWarp) + thread % kWarp / 4 * (S::kWidened ? 2 : 1);
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * S::kRuns; i++) visit(i, i / 2 * 16 + i % 2 * (S::kWidened ? 1 : 8));
    };
    if (16 * S::kRuns * kWarps > S::kHeadSize && first >= S::kHeadSize) return;
    const auto outputs = loadRun<2>(control.outputs + queryOf(thread, tile, 0));
    float values[2][2 * S::kRuns];
    const auto eachQuery = [&]<typename T>(T* base, uint32_t stride, auto visit) {
#pragma unroll
      for (int column = 0; column < 2; column++) {
        const auto [row, headStart] = outputs[column];
        T* head = base + (size_t{stride} * static_cast<uint32_t>(row) + (headStart + first));
        each([&](int i, int offset) {
          if (row != kNoRow) visit(values[column][i], head[offset]);
        });
      }
    };
#pragma unroll
    for (int column = 0; column < 2; column++) {
      const float factor = fastReciprocal(totals[column]) * (parameters.outputFactor * S::Math::kShrink);
      each([&](int i, int) { values[column][i] = sums[i / 2][i % 2 * 2 + column] * factor; });
    }
    if (S::kMostTiles > 1 && task.work.sharedKeys > 0) {
#pragma unroll
      for (int column = 0; column < 2; column++) {
        const auto [row, headStart] = outputs[column];
        if (row == kNoRow) continue;
        float* const head =
            parameters.ownMeans + (row * op.heads + headStart / S::kHeadSize) * partFloatsOf(S::kHeadSize);
        each([&](int i, int offset) { head[first + offset] = values[column][i]; });
        if (first == 0) head[S::kHeadSize] = largest[column] + __log2f(totals[column]) - S::Math::kWeightExponent;
      }
      return;
    }
    if (op.gated) {
      eachQuery(op.qkv.row<bf16>(0) + op.firstGateColumn(), op.qkv.stride,
                [](float& value, bf16 gate) { value *= gateFactor(gate); });
    }
    if (op.output.dtype == DType::f8) {
      eachQuery(op.output.row<f8>(0), op.output.stride, [](float value, f8& output) { output = f8(value); });
    } else {
      eachQuery(op.output.row<bf16>(0), op.output.stride, [](float value, bf16& output) { output = value; });
    }
  }
};

}  // namespace octavo::cuda::decode
