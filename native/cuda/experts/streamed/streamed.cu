// Experts for up to 8 rows, whose cost is reading the weights of those that were picked.
//
// Two kernels, in which every block routes for itself. The first is a linear whose rows are those of all the picked
// experts, and which weights each token's results. The second is a linear whose columns are theirs, so its products
// also sum over the experts. It routes and fills its ring while the first still runs.
#include "cuda/experts/streamed/ring.cuh"

namespace octavo::cuda::experts {
namespace {

using namespace streamed;

__device__ Control& controlBlock() { return *reinterpret_cast<Control*>(dynamicSharedMemory()); }

__device__ void clear(Visits& visits) {
  for (int i = threadIdx.x; i < sizeof(Visits) / sizeof(int); i += kThreads) reinterpret_cast<int*>(&visits)[i] = 0;
  __syncthreads();
}

// Borrows the ring, which must be empty.
__device__ void listVisits(const ExpertsOp& op, int liveRows, Control& control) {
  Visits& visits = control.visits;
  const int token = warpIndex();
  Pick pick{-1};
  if (token < liveRows) pick = route(op, token, reinterpret_cast<RoutingScratch*>(&control + 1)[token]);
  if (pick.member >= 0) atomicOr(&visits.picked[pick.member / kWarp], 1u << pick.member % kWarp);
  exposeToAsyncUnits();
  __syncthreads();
  if (token < liveRows) {
    int visit = 0, count = 0;
#pragma unroll
    for (int word = 0; word < ceilDivide(kMostMembers, kWarp); word++) {
      const int before = min(max(pick.member - word * kWarp, 0), kWarp);
      visit += __popc(visits.picked[word] & __funnelshift_lc(~0u, 0, before));
      count += __popc(visits.picked[word]);
    }
    if (pick.member >= 0) visits.members[visit] = pick.member, visits.weights[visit][token] = pick.weight;
    if (threadIdx.x == 0) visits.count = count;
  }
  __syncthreads();
}

template <typename Weight>
__device__ void multiplyTile(const Stage<Weight>& stage, bool scaled, const uint8_t* inputs, int rows,
                             float (&sums)[4]) {
  using Tile = WeightTile<Weight>;
  Tile tile;
  tile.load(stage.weights);
  const int token = min(lane() / 4, rows - 1);
  float parts[2][4] = {};  // two chains, to halve the latency
#pragma unroll
  for (int part = 0; part < Tile::kParts; part++) {
    auto chunk = *reinterpret_cast<const Chunk*>(inputs + InputTile<Weight>::offsetOf(token, 4 * part + lane() % 4));
    Tile::arrange(chunk);
    tile.decode(part).multiplyAdd(parts[part % 2], chunk);
  }
  const float2 scales = scaled ? float2{stage.scales[lane() / 4], stage.scales[lane() / 4 + kRowGroup]} : float2{1, 1};
  addScaled(sums, parts[0], scales), addScaled(sums, parts[1], scales);
}

// For each of the block's rows, one warp calls prepare(row) first, and gives finish(row, sums) the block's sums.
template <typename Weight, typename Product, typename InputsOf, typename Prepare, typename Finish>
__device__ void multiplyRows(const Parameters& parameters, const Product& product, Ring<Weight, Product>& ring,
                             Control& control, InputsOf inputsOf, Prepare prepare, Finish finish) {
  const int warp = warpIndex();
#pragma unroll 1
  for (int row = blockIdx.x, round = 0; row < product.rows; row += gridDim.x, round++) {
    const bool finishes = warp == round % kWarps;
    if (finishes) prepare(row);
    float sums[4] = {};
#pragma unroll 1
    for (int depth = warp; depth < product.depths; depth += kWarps) {
      ring.take([&](const Stage<Weight>& stage) {
        multiplyTile(stage, bool(product.stack.scales.values), inputsOf(stage, depth), parameters.rows, sums);
      });
    }
    auto& parts = control.parts[round % 2];
    parts[warp][lane()] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (!finishes) continue;
    float totals[4] = {};
#pragma unroll
    for (int source = 0; source < kWarps; source++) {
      const float4 part = parts[source][lane()];
      addScaled(totals, {part.x, part.y, part.z, part.w}, {InputTile<Weight>::kUnboost, InputTile<Weight>::kUnboost});
    }
    finish(row, totals);
  }
}

// The norm's divisor is the same along K, so it waits for the sums.
template <typename Weight>
__device__ void stageInputs(const Parameters& parameters, int depths, Control& control, uint8_t* tiles) {
  const ExpertsOp& op = parameters.op;
#pragma unroll 1
  for (int token = 0; token < parameters.rows; token++) {
    float squares = 0;
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < depths * WeightTile<Weight>::kColumns; column += kThreads * 8) {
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
      storeRun(reinterpret_cast<bf16*>(tiles + InputTile<Weight>::offsetOfColumn(parameters.rows, token, column)),
               values);
    }
    squares = reduceLanes(squares, Sum{});
    if (lane() == 0) control.squares[token][threadIdx.x / kWarp] = squares;
  }
  __syncthreads();
}

struct GateUpProduct {
  const ExpertStack& stack;
  const Visits& visits;
  int expertTiles, rows, depths;

  __device__ int2 locate(Place place) const {
    return {visits.members[place.row / expertTiles] * expertTiles + place.row % expertTiles, place.depth};
  }
};

struct DownProduct {
  const ExpertStack& stack;
  const Visits& visits;
  int expertTiles, expertDepths, rows, depths;

  __device__ int2 locate(Place place) const {
    return {visits.members[place.depth / expertDepths] * expertTiles + place.row, place.depth % expertDepths};
  }
};

// An expert's channels may end halfway through a depth tile, and zeros fill the rest.
template <typename DownWeight>
__device__ void storeInner(const Parameters& parameters, int visit, int token, int channel, float value) {
  using Inputs = InputTile<DownWeight>;
  const int channels = parameters.op.gateUpRows() / 2, padded = roundUp(channels, Inputs::Tile::kColumns);
  const auto store = [&](int column, float stored) {
    *reinterpret_cast<bf16*>(parameters.inner +
                             Inputs::offsetOfColumn(parameters.rows, token, visit * padded + column)) = stored;
  };
  store(channel, value * Inputs::kBoost);
  if (channels + channel < padded) store(channels + channel, 0);
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads, 2) streamGateUp(const __grid_constant__ Parameters parameters) {
  const ExpertsOp& op = parameters.op;
  Control& control = controlBlock();
  const Visits& visits = control.visits;
  const int liveRows = min(parameters.rows, parameters.step->tokens);
  prefetchVector(op.norm.weight), prefetchVector(op.routing.bias);
  clear(control.visits);
  awaitEarlierKernels();
  letNextKernelStart();  // no earlier, as it reads the logits at once
  listVisits(op, liveRows, control);

  const int expertTiles = op.gateUpRows() / kTileRows;
  const GateUpProduct product{op.gateUp, visits, expertTiles, visits.count * expertTiles,
                              ceilDivide(op.input.columns, WeightTile<Weight>::kColumns)};
  Ring<Weight, GateUpProduct> ring(parameters, product, control, 0);
  ring.start([] {});
  uint8_t* const tiles = reinterpret_cast<uint8_t*>(&control + 1) + kWarps * parameters.stages * sizeof(Stage<Weight>);
  stageInputs<Weight>(parameters, product.depths, control, tiles);

  const auto finish = [&](int row, const float (&sums)[4]) {
    const int visit = row / expertTiles, channel = row % expertTiles * kRowGroup + lane() / 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int token = lane() % 4 * 2 + i;
      if (token >= parameters.rows) break;
      float squares = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; warp++) squares += control.squares[token][warp];
      const float factor = rsqrtf(__fdividef(squares, op.input.columns) + op.norm.epsilon);
      const float gate = sums[i] * factor, weight = visits.weights[visit][token];
      const float value = weight == 0 ? 0 : gate * sigmoid(gate) * (sums[i + 2] * factor) * weight;
      storeInner<Weight>(parameters, visit, token, channel, value);
    }
  };
  const auto inputsOf = [&](const Stage<Weight>&, int depth) {
    return tiles + depth * InputTile<Weight>::bytes(parameters.rows);
  };
  multiplyRows(parameters, product, ring, control, inputsOf, [](int) {}, finish);
}

template <typename Weight>
__global__ void __launch_bounds__(kThreads, 2) streamDown(const __grid_constant__ Parameters parameters) {
  const ExpertsOp& op = parameters.op;
  Control& control = controlBlock();
  letNextKernelStart();
  clear(control.visits);
  listVisits(op, min(parameters.rows, parameters.step->tokens), control);

  const int expertDepths = ceilDivide(op.down.weight.columns, WeightTile<Weight>::kColumns);
  const DownProduct product{op.down,
                            control.visits,
                            op.downRows() / kTileRows,
                            expertDepths,
                            ceilDivide(op.output.columns, kTileRows),
                            control.visits.count * expertDepths};
  Ring<Weight, DownProduct> ring(parameters, product, control, InputTile<Weight>::bytes(parameters.rows));
  ring.start([] { awaitEarlierKernels(); });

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
  multiplyRows(
      parameters, product, ring, control, [](const Stage<Weight>& stage, int) { return stage.inputs; }, prepare,
      finish);
}

// One of the two kernels, with what its shared memory must hold.
struct Phase {
  void (*kernel)(Parameters);
  int stageBytes;
  int stageBytesPerRow, fixedBytesPerRow;

  int stagesIn(int sharedBytes, int rows) const {
    const int ringBytes = sharedBytes - sizeof(Control) - rows * fixedBytesPerRow;
    return std::min(kMostStages, ringBytes / (kWarps * (stageBytes + rows * stageBytesPerRow)));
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
    const int tileBytes = InputTile<Weight>::bytes(1),
              depths = ceilDivide(op.input.columns, WeightTile<Weight>::kColumns);
    return std::pair{Phase{context.load(streamGateUp<Weight>), sizeof(Stage<Weight>), 0, depths * tileBytes},
                     Phase{context.load(streamDown<Weight>), sizeof(Stage<Weight>), tileBytes, 0}};
  });
  const int mostRows = std::min(op.input.rows, kStreamedRows);
  if (gateUp.stagesIn(context.sharedBytesPerBlock, mostRows) < 2) return nullptr;

  const size_t rowBytes = roundUp(op.gateUpRows() / 2, kTileRowBytes) * sizeof(bf16);
  const Allocation memory =
      context.scratch(Scratch::experts, kCounterBytes + mostRows * op.picks() * mostRows * rowBytes);
  return [&context, op, gateUp, down, memory](int rows) {
    const Parameters parameters{op, context.step,  static_cast<uint8_t*>(memory.get()) + kCounterBytes, rows,
                                0,  context.hopper};
    gateUp.launch(context, parameters);
    down.launch(context, parameters);
  };
}

}  // namespace octavo::cuda::experts
