// A task multiplies a block of input rows by one strip of the weights, a span of columns at a time. Spans start at
// the same columns for any number of rows, so each row's sums are always formed in the same order.
#include "core/ops/linear.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/span.h"

#ifdef OCTAVO_PAIR_MATH
#include "cpu/kernels/amx_span.h"
#endif

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// A block of input rows stays in L2.
constexpr int kBlockRows = 32 * kTileRows;
constexpr int kFewRows = 32;
constexpr int kScalesAhead = 4 * kMatrixRowMultiple;

// The scales of each panel of a strip, for the span that starts at `column`.
void loadScales(const LinearOp& op, int strip, int column, float gain, Floats* scales) {
  for (int panel = 0; panel < kStripPanels; ++panel) {
    const int row = strip * kStripRows + panel * kLanes;
    if (op.scales.granularity == WeightScales::none || row >= op.weight.rows) {
      scales[panel] = splat(gain);
    } else if (op.scales.granularity == WeightScales::row) {
      scales[panel] = load(op.scales.values.row<float>(0) + row) * gain;
    } else if (op.scales.granularity == WeightScales::vector) {
      const float* own = op.scales.vectorsAt(row, column / kScaleColumns);
      scales[panel] = load(own) * gain;
      __builtin_prefetch(own + kScalesAhead);
    } else {
      const auto scaleOf = [&](int lane) {
        return splat(op.scales.values.row<float>((row + lane) / kRowGroup)[column / kScaleColumns] * gain);
      };
      scales[panel] = kLaneIndex < kRowGroup ? scaleOf(0) : scaleOf(kLanes - 1);
    }
  }
}

template <typename Math, typename Stored>
class Linear {
 public:
  Linear(const LinearOp& op, Workspace& workspace) : op_(op), workspace_(workspace) {
    workspace.local.reserve(std::max(sizeof(Scratch), paddedToLanes(op.weight.columns) * sizeof(float)));
    if (preparesInput()) workspace.shared.reserve(sizeof(Input) * (op.input.rows + kSpareRows) * preparedStride());
  }

  void operator()(const Step& step) const {
    const int rows = step.rowsOf(op_.extent);
    const Tensor input = preparesInput() ? prepareInput(rows) : op_.input;
    const int strips = ceilDivide(op_.weight.rows, kStripRows);
    const int blocks = ceilDivide(rows, kBlockRows);
    workspace_.pool.forEach(blocks * strips, [&](int task, int thread) {
      const int blockRows = roundUp(ceilDivide(rows, blocks), kTileRows);
      const int firstRow = task / strips * blockRows;
      runTask(input, task % strips, firstRow, std::min(blockRows, rows - firstRow),
              *workspace_.local.as<Scratch>(thread));
    });
  }

 private:
  using Input = typename Math::Input;

  struct Scratch {
    alignas(Floats) float sums[kBlockRows * kStripRows];
    alignas(Floats) Input decoded[kSpanColumns * kStripRows];
  };

  static constexpr bool kOnAmx = requires { &Math::arrange; };
  static constexpr int kSpareRows = kOnAmx ? kLanes : 0;

  bool preparesInput() const { return kOnAmx || op_.norm.kind != Norm::none || op_.input.dtype != kDTypeOf<Input>; }
  // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
  int preparedStride() const {
    constexpr int kLine = kCacheLine / sizeof(Input);
    return (roundUp(op_.weight.columns, 2 * kLine) / kLine | 1) * kLine;
  }

  Tensor prepareInput(int rows) const {
    const int columns = op_.weight.columns;
    const Tensor prepared{workspace_.shared.as<void>(), kDTypeOf<Input>, rows, columns, preparedStride()};
    forEachRow(workspace_, rows, [&](int row, int thread) {
      float* values = workspace_.local.as<float>(thread);
      widenRow(op_.input.dtype, addressOf(op_.input, row), values, columns);
      normalizeRow(values, columns, op_.norm);
      narrowRow(prepared.dtype, values, prepared.row<Input>(row), columns);
      if constexpr (kOnAmx) Math::arrange(prepared.row<Input>(row), columns);
    });
    return prepared;
  }

  void runTask(const Tensor& input, int strip, int firstRow, int rows, Scratch& scratch) const {
    const bool gridScales =
        op_.scales.granularity == WeightScales::block || op_.scales.granularity == WeightScales::vector;
    const bool grouped = op_.weight.dtype == DType::groupedF8;
    const int spanColumns = grouped ? kF8GroupColumns : gridScales ? kScaleColumns : kSpanColumns;
    const float* groupScales = grouped ? groupScalesOf(op_.weight, strip, 0) : nullptr;
    const Stored* weights = stripOf<Stored>(op_.weight, strip);
    Floats scales[kStripPanels], bothScales[kStripPanels];
    if (rows <= kFewRows) prefetchEpilogue(op_, strip, firstRow, rows);
    for (int column = 0; column < op_.weight.columns; column += spanColumns) {
      if (gridScales || column == 0) loadScales(op_, strip, column, kDecodeGain<Stored>, scales);
      for (int panel = 0; grouped && panel < kStripPanels; ++panel, groupScales += kLanes) {
        bothScales[panel] = scales[panel] * load(groupScales);
        __builtin_prefetch(groupScales + 4 * kStripRows);
      }
      const int depth = std::min(spanColumns, op_.weight.columns - column);
      const Stored* span = weights + stripLength<Stored>(column);
      const void* ahead = span + stripLength<Stored>(kSpanColumns);
      const Product product{.pieceDepth = depth,
                            .depth = depth,
                            .stepStride = kStripStepElements,
                            .input = input.row<Input>(firstRow) + column,
                            .inputStride = static_cast<size_t>(input.stride),
                            .rows = rows,
                            .scales = grouped ? bothScales : scales,
                            .sums = scratch.sums,
                            .sumStride = kStripRows,
                            .adds = column > 0,
                            .ahead = &ahead,
                            .aheadBytes = static_cast<int>(stripLength<Stored>(depth) * sizeof(Stored))};
      multiplySpan(Math{}, product, span, scratch.decoded);
    }
    const auto finish = op_.output.dtype == DType::bf16 ? finishStrip<Bf16> : finishStrip<float>;
    finish(op_, strip, firstRow, rows, scratch.sums);
  }

  LinearOp op_;
  Workspace& workspace_;
};

}  // namespace

Kernel compile(const LinearOp& op, Workspace& workspace) {
  const auto kernelOf = [&]<typename Math, typename Stored>(Math, Stored) {
#ifdef OCTAVO_PAIR_MATH
    if constexpr (std::is_same_v<Math, PairMath>) {
      if (workspace.amx) return Kernel(Linear<AmxMath, Stored>(op, workspace));
    }
#endif
    return Kernel(Linear<Math, Stored>(op, workspace));
  };
  // A group's sums would leave AMX's tiles after every product.
  const DType activations = workspace.amx && op.weight.dtype == DType::groupedF8 ? DType::f32 : op.input.dtype;
  if (!isChunked(op.weight.dtype)) return withMath(activations, op.weight.dtype, kernelOf);
  return withChunk(op.weight.dtype, [&](auto chunk) {
#ifdef OCTAVO_PAIR_MATH
    if (activations == DType::bf16) return kernelOf(PairMath{}, chunk);
#endif
    return kernelOf(FloatMath{}, chunk);
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
