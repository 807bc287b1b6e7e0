// Experts for up to 8 rows, whose cost is reading the weights of those that were picked.
//
// Two kernels, in which every block routes for itself. The first is a linear whose rows are those of all the picked
// experts, and which weights each token's results. The second is a linear whose columns are theirs, so its products
// also sum over the experts. It routes while the first still runs, and asks for its weights as soon as the first has
// asked for its own: any sooner, and it would take memory's time from them.
#include "cuda/experts/streamed/pipeline.cuh"

namespace octavo::cuda::experts {
namespace {

using namespace streamed;

__device__ void clear(Visits& visits) {
  for (int i = threadIdx.x; i < sizeof(Visits) / sizeof(int); i += kThreads) reinterpret_cast<int*>(&visits)[i] = 0;
  __syncthreads();
}

// Borrows the ring, which must be empty. Warp t has token t.
__device__ void listVisits(const ExpertsOp& op, int token, int liveRows, Control& control) {
  Visits& visits = control.visits;
  Pick pick{-1};
  if (token < liveRows) pick = route(op, token, reinterpret_cast<RoutingScratch*>(&control + 1)[token]);
  if (pick.member >= 0) atomicOr(&visits.picked[pick.member / kWarp], 1u << pick.member % kWarp);
  exposeToAsyncUnits();
  __syncthreads();
  if (token < liveRows) {
    int visit = 0, count = 0;
#pragma unroll 4
    for (int word = 0; word * kWarp < op.members(); word++) {
      visit += __popc(visits.picked[word] & __funnelshift_lc(~0u, 0, max(pick.member - word * kWarp, 0)));
      count += __popc(visits.picked[word]);
    }
    if (pick.member >= 0) visits.members[visit] = pick.member, visits.weights[visit][token] = pick.weight;
    if (threadIdx.x == 0) visits.count = count;
  }
  __syncthreads();
}

// For the multipliers. The norm's divisor is the same along K, so it waits for the sums.
template <typename Weight>
__device__ void stageInputs(const Parameters& parameters, int depths, Control& control, uint8_t* tiles) {
  constexpr int kStagers = kMultipliers * kWarp;
  const ExpertsOp& op = parameters.op;
#pragma unroll 1
  for (int token = 0; token < parameters.rows; token++) {
    float squares = 0;
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < depths * WeightTile<Weight>::kColumns; column += kStagers * 8) {
      Run<float, 8> values{};
      if (column < op.input.columns) {
        const auto inputs = loadRun<8>(op.input.row<bf16>(token) + column);
        const auto weights = loadRun<8>(op.norm.weight.row<float>(0) + column);
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const float input = inputs[i];
          squares = fmaf(input, input, squares);
          values[i] = input * weights[i] * InputTile<Weight>::kBoost;
        }
      }
      storeRun(InputTile<Weight>::at(tiles, parameters.rows, token, column), values);
    }
    squares = reduceLanes(squares, Sum{});
    if (lane() == 0) control.squares[token][threadIdx.x / kWarp] = squares;
  }
  syncThreads(1, kStagers);
}

// It only says when best to start, so it needs no ordering. Every block of the first kernel has started before the
// second does, so the wait for it must end.
__device__ volatile int& requestedFlag(const Parameters& parameters) {
  return parameters.requested[blockIdx.x * kWarp];
}

struct GateUpProduct {
  const Visits& visits;
  Divisor expertTiles;
  int stackDepths, rows, depths;

  __device__ int2 locate(int row, int depth) const {
    const auto [visit, tile] = expertTiles.divide(row);
    return {visits.members[visit] * expertTiles.value + tile, depth};
  }
};

struct DownProduct {
  const Visits& visits;
  Divisor expertDepths;
  int expertTiles, stackDepths, rows, depths;

  __device__ int2 locate(int row, int depth) const {
    const auto [visit, depthTile] = expertDepths.divide(depth);
    return {visits.members[visit] * expertTiles + row, depthTile};
  }
};

// A lane has one channel of two tokens. An expert may end halfway through a depth tile, and zeros fill the rest.
template <typename Weight>
__device__ void finishGateUp(const Parameters& parameters, const Control& control, int visit, int channel,
                             const float (&sums)[4]) {
  using Inputs = InputTile<Weight>;
  const ExpertsOp& op = parameters.op;
  const int channels = op.gateUpRows() / 2, padded = roundUp(channels, Inputs::Tile::kColumns);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int token = lane() % 4 * 2 + i;
    if (token >= parameters.rows) break;
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kMultipliers; warp++) squares += control.squares[token][warp];
    const float factor = rsqrtf(squares * fastReciprocal(op.input.columns) + op.norm.epsilon);
    const float weight = control.visits.weights[visit][token];
    const float value = weight == 0 ? 0 : siluTimes(sums[i] * factor, sums[i + 2] * factor) * weight;
    *Inputs::at(parameters.inner, parameters.rows, token, visit * padded + channel) = value * Inputs::kBoost;
    if (channels + channel >= padded) continue;
    *Inputs::at(parameters.inner, parameters.rows, token, visit * padded + channels + channel) = 0.f;
  }
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads, 2) streamGateUp(const __grid_constant__ Parameters parameters) {
  const ExpertsOp& op = parameters.op;
  auto& control = *reinterpret_cast<Control*>(dynamicSharedMemory());
  const int warp = uniform(threadIdx.x / kWarp), liveRows = min(parameters.rows, parameters.step->tokens);
  const Pipeline<Weight, false> pipeline(parameters, op.gateUp, control);
  const Divisor expertTiles(op.gateUpRows() / kTileRows);
  prefetchVector(op.norm.weight), prefetchVector(op.routing.bias);
  clear(control.visits);
  awaitEarlierKernels();
  letNextKernelStart();  // no earlier, as it reads the logits at once
  listVisits(op, warp, liveRows, control);

  const int depths = InputTile<Weight>::count(op.input.columns);
  const GateUpProduct product{control.visits, expertTiles, depths, control.visits.count * expertTiles.value, depths};
  if (warp < kMultipliers) {
    stageInputs<Weight>(parameters, depths, control, pipeline.end());
    return pipeline.multiply(product, warp, pipeline.end());
  }
  if (warp < kFinisher) {
    if (warp == kMultipliers) requestedFlag(parameters) = 0;
    pipeline.feed(product, warp - kMultipliers);
    if (warp == kMultipliers) requestedFlag(parameters) = 1;
    return awaitAllCopies();
  }
  const auto finish = [&](int row, const float (&sums)[4]) {
    const auto [visit, tile] = expertTiles.divide(row);
    finishGateUp<Weight>(parameters, control, visit, tile * kRowGroup + lane() / 4, sums);
  };
  pipeline.collect(product.rows, [](int) {}, finish);
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads, 2) streamDown(const __grid_constant__ Parameters parameters) {
  const ExpertsOp& op = parameters.op;
  auto& control = *reinterpret_cast<Control*>(dynamicSharedMemory());
  const int warp = uniform(threadIdx.x / kWarp);
  letNextKernelStart();
  const Pipeline<Weight, true> pipeline(parameters, op.down, control);
  clear(control.visits);
  listVisits(op, warp, min(parameters.rows, parameters.step->tokens), control);

  const int depths = InputTile<Weight>::count(op.down.weight.columns), rows = ceilDivide(op.output.columns, kTileRows);
  const DownProduct product{
      control.visits, Divisor(depths), op.downRows() / kTileRows, depths, rows, control.visits.count * depths};
  if (warp < kMultipliers) return pipeline.multiply(product, warp, nullptr);
  if (warp < kFinisher) {
    while (!requestedFlag(parameters)) __nanosleep(100);
    pipeline.feed(product, warp - kMultipliers);
    return awaitAllCopies();
  }

  const auto eachOutput = [&](int row, auto visit) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = lane() % 4 * 2 + i % 2, column = row * kTileRows + i / 2 * kRowGroup + lane() / 4;
      if (token < parameters.rows && column < op.output.columns) visit(i, token, column);
    }
  };
  bf16 residual[4] = {};
  const auto prepare = [&](int row) {
    if (!op.residual) return;
    eachOutput(row, [&](int i, int token, int column) { residual[i] = op.residual.row<bf16>(token)[column]; });
  };
  const auto finish = [&](int row, const float (&sums)[4]) {
    eachOutput(
        row, [&](int i, int token, int column) { op.output.row<bf16>(token)[column] = sums[i] + float(residual[i]); });
  };
  awaitEarlierKernels();
  pipeline.collect(rows, prepare, finish);
}

// One of the two kernels, with what its shared memory must hold.
struct Phase {
  void (*kernel)(Parameters);
  int stageBytes;
  int stageBytesPerRow, fixedBytesPerRow;

  int stagesIn(int sharedBytes, int rows) const {
    const int ringBytes = sharedBytes - sizeof(Control) - rows * fixedBytesPerRow;
    return std::min(kMostStages, ringBytes / (stageBytes + rows * stageBytesPerRow));
  }

  // With many inputs a kernel runs long, and a deep ring is worth more than overlapping its neighbours.
  void launch(Context& context, Parameters parameters) const {
    Grid grid = context.oneBlockEach(kThreads);
    if (stagesIn(grid.sharedBytes, parameters.rows) < 3) grid.sharedBytes = context.sharedBytesPerBlock;
    parameters.stages = stagesIn(grid.sharedBytes, parameters.rows);
    context.launch(kernel, grid, parameters);
  }
};

}  // namespace

RowLaunch compileStreamed(Context& context, const ExpertsOp& op) {
  if (op.gateUp.weight.dtype != op.down.weight.dtype) return nullptr;
  const auto [gateUp, down] = pickForWeights(op.down.weight.dtype, {}, [&]<typename Weight, bool>() {
    const int tileBytes = InputTile<Weight>::bytes(1), depths = InputTile<Weight>::count(op.input.columns);
    return std::pair{Phase{context.load(streamGateUp<Weight>), sizeof(Stage<Weight>), 0, depths * tileBytes},
                     Phase{context.load(streamDown<Weight>), sizeof(Stage<Weight>), kMultipliers * tileBytes, 0}};
  });
  const int mostRows = std::min(op.input.rows, kStreamedRows);
  if (gateUp.stagesIn(context.sharedBytesPerBlock, mostRows) < 2) return nullptr;

  const size_t flagBytes = context.multiprocessors * kWarp * sizeof(int);
  const size_t rowBytes = roundUp(op.gateUpRows() / 2, kTileRowBytes) * sizeof(bf16);
  const Allocation memory =
      context.scratch(Scratch::experts, kCounterBytes + flagBytes + mostRows * op.picks() * mostRows * rowBytes);
  return [&context, op, gateUp, down, memory, flagBytes](int rows) {
    uint8_t* const flags = static_cast<uint8_t*>(memory.get()) + kCounterBytes;
    const Parameters parameters{op, context.step,  reinterpret_cast<int*>(flags), flags + flagBytes, rows,
                                0,  context.hopper};
    gateUp.launch(context, parameters);
    down.launch(context, parameters);
  };
}

}  // namespace octavo::cuda::experts
