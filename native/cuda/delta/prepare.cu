// A team prepares one head's chunk. Its square matrices are grids of 4 × 4 fragments.
#include "cuda/delta/chunk_inputs.cuh"

namespace octavo::cuda {
namespace {

// A fragment in FP32.
struct Square {
  float sums[2][4] = {};

  // Adds left · rightᵀ.
  __device__ void addProduct(const Fragment& left, const Fragment& right) {
    multiplyAdd(sums[0], left, right[0], right[2]);
    multiplyAdd(sums[1], left, right[1], right[3]);
  }

  // Sets each of the lane's values to body(row, column, value, index).
  template <typename Body>
  __device__ Square& update(Body body) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      float& value = sums[i / 4][i % 4];
      value = body(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2, value, i);
    }
    return *this;
  }

  __device__ float operator[](int index) const { return sums[index / 4][index % 4]; }
  __device__ Run<uint32_t, 4> packed() const {
    Run<uint32_t, 4> fragment;
    packFragment(fragment.values, sums);
    return fragment;
  }
};

// Halving a fragment's rows again and again first parts a row from an earlier one when the halves have `half` rows.
__device__ bool partedAt(int half, int row, int column) { return (row ^ column) < 2 * half && (row & ~column & half); }

template <int kSize, bool kByChannel, bool kFetchesAhead>
class Preparation {
 public:
  struct Shared {
    ChunkInputs<kSize, kByChannel, kFetchesAhead> inputs;
    // Below the diagonal −P(K), and on it each fragment's own T.
    Run<uint32_t, 4> system[kChunkFragments * (kChunkFragments + 1) / 2][kWarp];
  };

  __device__ Preparation(Shared& shared, PreparedChunk<kSize>& chunk) : shared_(shared), chunk_(chunk) {}

  __device__ void run() {
    if (warp_ < kChunkFragments) {
      onDiagonal(warp_ * kFragmentSize);
    } else {
      for (int index = warp_ - kChunkFragments; index < 6; index += kTeamWarps - kChunkFragments) {
        const int down = 1 + (index >= 1) + (index >= 3);
        belowDiagonal(down * kFragmentSize, (index - down * (down - 1) / 2) * kFragmentSize);
      }
    }
    writeDecayed();
    syncTeam();
    const int channel = warp_ * kFragmentSize;
    if (channel >= kSize) return;
    Run<uint32_t, 4> solved[kChunkFragments];
    solve<kDeltaValue>(channel, solved);
#pragma unroll
    for (int i = 0; i < kChunkFragments; i++) chunk_.tile.values[warp_][i][lane_] = solved[i];
    solve<kDeltaKey>(channel, solved);
#pragma unroll
    for (int i = 0; i < 4 * kChunkFragments; i++) {
      chunk_.recall.cores[channel / 8 + i % 2][i / 2].pairs[lane_] = solved[i / 4][i % 4];
    }
  }

 private:
  struct Products {
    Square keys, queries;
  };

  __device__ Run<uint32_t, 4>& system(int row, int column) const {
    const int down = row / kFragmentSize;
    return shared_.system[down * (down + 1) / 2 + column / kFragmentSize][lane_];
  }

  // For two channels, between two rows in either order. No exponent is ever positive, so no decay is too strong.
  __device__ uint32_t decayBetween(float2 first, float2 second) const {
    return packPair(fastExp2(-fabsf(first.x - second.x)), fastExp2(-fabsf(first.y - second.y)));
  }

  // With a decay for each channel, both sides decay to a row that lies between them: `middleOf` names it.
  template <bool kOnDiagonal, typename Middle>
  __device__ Products multiply(int row, int column, Middle middleOf) const {
    Products products;
#pragma unroll
    for (int channel = 0; channel < kSize; channel += kFragmentSize) {
      Fragment keys, queries, earlierKeys;
      inputs_.loadFragment(keys, kDeltaKey, row, channel);
      inputs_.loadFragment(queries, kDeltaQuery, row, channel);
      if (!kOnDiagonal) inputs_.loadFragment(earlierKeys, kDeltaKey, column, channel);
#pragma unroll
      for (int i = 0; kByChannel && i < 4; i++) {
        const int within = lane_ / 4 + i % 2 * 8, pair = channel + i / 2 * 8 + lane_ % 4 * 2;
        const float2 middle = inputs_.logDecays(row + middleOf(within), pair);
        const uint32_t decay = decayBetween(inputs_.logDecays(row + within, pair), middle);
        keys[i] = multiplyPairs(keys[i], decay);
        queries[i] = multiplyPairs(queries[i], decay);
        if (kOnDiagonal) continue;
        earlierKeys[i] = multiplyPairs(earlierKeys[i], decayBetween(inputs_.logDecays(column + within, pair), middle));
      }
      products.keys.addProduct(keys, kOnDiagonal ? keys : earlierKeys);
      products.queries.addProduct(queries, kOnDiagonal ? keys : earlierKeys);
    }
    if constexpr (!kByChannel) {
      Square decays;
      decays.update([&](int i, int j, float, int) {
        const float between = inputs_.logDecayAt(row + i) - inputs_.logDecayAt(column + j);
        return kOnDiagonal && i < j ? 0 : fastExp2(between);
      });
      const auto decayed = [&](int, int, float value, int index) { return value * decays[index]; };
      products.keys.update(decayed);
      products.queries.update(decayed);
    }
    return products;
  }

  // No one row lies between all the pairs of a fragment on the diagonal, so each halving takes its own product.
  __device__ Products multiplyByHalves(int row) const {
    Products products;
#pragma unroll
    for (int channel = 0; channel < kSize; channel += kFragmentSize) {
      Fragment keys, queries;
      inputs_.loadFragment(keys, kDeltaKey, row, channel);
      inputs_.loadFragment(queries, kDeltaQuery, row, channel);
      products.queries.addProduct(queries, keys);
    }
    products.queries.update([](int i, int j, float value, int) { return i == j ? value : 0; });
#pragma unroll 1
    for (int half = 1; half < kFragmentSize; half *= 2) {
      const Products level = multiply<true>(row, row, [=](int within) { return (within & -half) | half; });
      const auto take = [&](Square& target, const Square& source) {
        target.update(
            [&](int i, int j, float value, int index) { return partedAt(half, i, j) ? source[index] : value; });
      };
      take(products.keys, level.keys);
      take(products.queries, level.queries);
    }
    return products;
  }

  __device__ void writeAttention(int row, int column, const Square& square) const {
    const auto fragment = square.packed();
#pragma unroll
    for (int i = 0; i < 4; i++) chunk_.attention.cores[column / 8 + i / 2][row / 8 + i % 2].pairs[lane_] = fragment[i];
  }

  __device__ void belowDiagonal(int row, int column) const {
    Products products = multiply<false>(row, column, [](int) { return 0; });
    writeAttention(row, column, products.queries);
    writeAttention(column, row, {});
    system(row, column) = products.keys.update([](int, int, float value, int) { return -value; }).packed();
  }

  // Joining two halves whose inverses are in T, coupled by A, gives T − T·A·T.
  __device__ void onDiagonal(int row) const {
    Products products = kByChannel ? multiplyByHalves(row) : multiply<true>(row, row, [](int) { return 0; });
    writeAttention(row, row, products.queries);
    const float* betas = inputs_.betas + row;
    products.keys.update([&](int i, int, float value, int) { return -betas[i] * value; });
    Square inverse;
    Square transposed = inverse.update([](int i, int j, float, int) { return float(i == j); });
#pragma unroll
    for (int half = 1; half < kFragmentSize; half *= 2) {
      Square coupling, coupled;
      coupling.update([&](int i, int j, float, int index) { return partedAt(half, i, j) ? products.keys[index] : 0; });
      coupled.addProduct(transposed.packed().values, coupling.packed().values);
      const auto before = inverse.packed(), partial = coupled.packed();
      inverse.addProduct(before.values, partial.values);
      transposed.addProduct(partial.values, before.values);
    }
    system(row, row) = inverse.update([&](int, int j, float value, int) { return value * betas[j]; }).packed();
  }

  // A warp has eight rows, and each eight of its lanes a core.
  __device__ void writeDecayed() const {
    const int row = warp_ * 8 + lane_ % 8;
#pragma unroll
    for (int i = 0; i < ceilDivide(kSize, 32); i++) {
      const int core = 4 * i + lane_ / 8;
      if (kSize < 32 && core >= kSize / 8) break;
      uint4 query = inputs_.piece(kDeltaQuery, row, 8 * core), key = inputs_.piece(kDeltaKey, row, 8 * core);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float2 own = inputs_.logDecays(row, 8 * core + 2 * j);
        (&query.x)[j] = multiplyPairs((&query.x)[j], decayBetween(own, {}));
        (&key.x)[j] =
            multiplyPairs((&key.x)[j], decayBetween(own, inputs_.logDecays(kChunkRows - 1, 8 * core + 2 * j)));
      }
      chunk_.queries.cores[core][warp_].rows[lane_ % 8] = query;
      chunk_.keys.cores[warp_][core].rows[lane_ % 8] = key;
    }
    const int channel = teamThread();
    if (channel < kSize) chunk_.decays[channel] = fastExp2(inputs_.logDecayAt(kChunkRows - 1, channel));
  }

  // T times 16 channels of V or of −K ⊙ e^G, by forward substitution over fragments. The result's rows are channels.
  template <int kPart>
  __device__ void solve(int channel, Run<uint32_t, 4> (&solved)[kChunkFragments]) const {
#pragma unroll
    for (int row = 0; row < kChunkRows; row += kFragmentSize) {
      Fragment given;
      inputs_.loadTransposed(given, kPart, row, channel);
      Square rest, result;
      rest.update([&](int i, int j, float, int index) {
        const float2 pair = unpackPair(given[index / 2]);
        const float value = index % 2 ? pair.y : pair.x;
        return kPart == kDeltaKey ? -value * fastExp2(inputs_.logDecayAt(row + j, channel + i)) : value;
      });
#pragma unroll
      for (int column = 0; column < row; column += kFragmentSize) {
        const auto coupling = system(row, column);
        rest.addProduct(solved[column / kFragmentSize].values, coupling.values);
      }
      const auto inverse = system(row, row);
      result.addProduct(rest.packed().values, inverse.values);
      solved[row / kFragmentSize] = result.packed();
    }
  }

  Shared& shared_;
  PreparedChunk<kSize>& chunk_;
  const ChunkInputs<kSize, kByChannel, kFetchesAhead>& inputs_ = shared_.inputs;
  const int warp_ = uniform(teamThread() / kWarp), lane_ = threadIdx.x % kWarp;
};

// Items count heads within chunks.
__device__ ChunkPlace placeOf(const ChunkBatch& batch, unsigned item) {
  const int head = item % batch.op.heads, chunk = item / batch.op.heads;
  int index = batch.runCount - 1;
  while (batch.runs[index].firstChunk > chunk) index--;
  const ChunkBatch::Run& run = batch.runs[index];
  const int done = (chunk - run.firstChunk) * kChunkRows;
  return {head, run.firstRow + done, min(run.rows - done, kChunkRows), done > 0,
          done > 0 ? kNoState : batch.step->sequence(run.sequence).state};
}

constexpr int kMostTeams = 2;

template <int kSize, bool kByChannel, bool kFetchesAhead>
__global__ void __launch_bounds__(kMostTeams* kTeamThreads, 1) prepare(const __grid_constant__ ChunkBatch batch) {
  using Kernel = Preparation<kSize, kByChannel, kFetchesAhead>;
  const int team = uniform(threadIdx.x / kTeamThreads), stride = gridDim.x * (blockDim.x / kTeamThreads);
  auto& shared = reinterpret_cast<typename Kernel::Shared*>(dynamicSharedMemory())[team];
  letNextKernelStart();
  const int first = team * gridDim.x + blockIdx.x, end = batch.chunkCount * batch.op.heads;
  if (first >= end) return;
  ChunkPlace place = placeOf(batch, first);
  awaitEarlierKernels();
  RowGates gates = shared.inputs.fetch(batch.op, place);
  for (int item = first; item < end; item += stride) {
    const auto fetchNext = [&] {
      if (item + stride < end) gates = shared.inputs.fetch(batch.op, place = placeOf(batch, item + stride));
    };
    shared.inputs.activate(batch.op, place, gates);
    if (kFetchesAhead) fetchNext();
    Kernel(shared, batch.chunk<kSize>(item)).run();
    syncTeam();
    if (teamThread() == kTeamThreads / 2) batch.markPrepared(item);
    if (!kFetchesAhead) fetchNext();
  }
}

template <int kSize, bool kByChannel, bool kFetchesAhead>
ChunkLaunch compileFor(Context& context, bool leavesRoom) {
  constexpr int kTeamBytes = sizeof(typename Preparation<kSize, kByChannel, kFetchesAhead>::Shared);
  static_assert(kFetchesAhead || kTeamBytes <= 99 * 1024, "a team must fit the smallest card");
  const int teams = std::min(kMostTeams, context.sharedBytesPerBlock / kTeamBytes);
  return [=, &context, kernel = context.load(prepare<kSize, kByChannel, kFetchesAhead>)](const ChunkBatch& batch) {
    int blocks = context.multiprocessors;
    const int scanning = batch.runCount * batch.op.heads;
    if (leavesRoom) blocks -= std::min(scanning, blocks / 4);
    // So many keep pace with the scan. More would run ahead, and push chunks out of L2 before they are read.
    if (kFetchesAhead) blocks = std::min(blocks, ceilDivide(5 * scanning, 2));
    blocks = std::min(blocks, batch.chunkCount * batch.op.heads);
    context.launch(kernel, {dim3(blocks), teams * kTeamThreads, size_t(teams) * kTeamBytes}, batch);
  };
}

}  // namespace

ChunkLaunch compileChunkPreparation(Context& context, const DeltaOp& op) {
  const bool tuned = context.hopper && op.headSize == kWarpgroupScanSize;
  // Decays for each channel take the room that fetching ahead needs.
  if (tuned && !op.decaysByChannel()) return compileFor<kWarpgroupScanSize, false, true>(context, tuned);
  return withDeltaHeadSize(op, [&]<int kSize>() {
    return op.decaysByChannel() ? compileFor<kSize, true, false>(context, tuned)
                                : compileFor<kSize, false, false>(context, tuned);
  });
}

}  // namespace octavo::cuda
