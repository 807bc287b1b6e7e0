// A task multiplies a block of input rows by one strip of the weights, a span of columns at a time. Spans start at
// the same columns for any number of rows, so each row's sums are always formed in the same order.
#include "core/ops/linear.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// A decoded span stays in L1, and a block of input rows in L2.
constexpr int kSpanColumns = 2 * kScaleColumns;
constexpr int kBlockRows = 32 * kTileRows;
constexpr int kFewRows = 32;
constexpr int kScalesAhead = 4 * kMatrixRowMultiple;

Floats timesSigmoid(Floats x, Floats argument) { return x / (1.f + exponential(-argument)); }

Floats exactGelu(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] *= 0.5f * std::erfc(x[lane] * static_cast<float>(-M_SQRT1_2));
  return x;
}

[[gnu::always_inline]] inline Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::silu:
      return timesSigmoid(x, x);
    case Activation::geluTanh:
      return timesSigmoid(x, static_cast<float>(M_2_SQRTPI * M_SQRT2) * (x + 0.044715f * x * x * x));
    case Activation::gelu:
      return exactGelu(x);
    case Activation::relu:
      return larger(x, Floats{});
  }
  return x;
}

// Reads a vector's worth of the runs of kRowGroup values that alternate with other runs.
Floats loadAlternateRuns(const float* source) {
  if constexpr (kLanes > kRowGroup) return kLaneIndex < kRowGroup ? load(source) : load(source + kRowGroup);
  return load(source);
}

// Turns the sums of a strip into outputs.
template <typename Output>
void finishStrip(const LinearOp& op, int strip, int firstRow, int rows, const float* sums) {
  const int weightRows = std::min(kStripRows, op.weight.rows - strip * kStripRows);
  alignas(Floats) float bias[kStripRows] = {};
  if (op.bias) std::copy_n(op.bias.row<float>(0) + strip * kStripRows, weightRows, bias);
  const bool gated = op.gated;
  const Activation activation = op.activation;
  const float gain = op.gain;
  const Tensor residual = op.residual, output = op.output;
  const int width = gated ? weightRows / 2 : weightRows;
  const int firstColumn = strip * (gated ? kStripRows / 2 : kStripRows);
  for (int row = firstRow; row < firstRow + rows; ++row, sums += kStripRows) {
    for (int i = 0; i < width; i += kLanes) {
      const int gate = i + i / kRowGroup * kRowGroup, up = gate + kRowGroup;
      const auto biased = [&](int at) { return loadAlternateRuns(sums + at) + loadAlternateRuns(bias + at); };
      Floats values = activate(activation, gated ? biased(gate) : load(sums + i) + load(bias + i)) * gain;
      if (gated) values *= biased(up);
      if (residual) values += loadSome(residual.row<Output>(row) + firstColumn + i, width - i);
      storeSome(output.row<Output>(row) + firstColumn + i, values, width - i);
    }
  }
}

// Outputs and residuals were last touched by other cores, and scales a whole step ago. A task with few rows is short
// enough for those misses to show, so it starts them first.
[[gnu::always_inline]] inline void prefetchEpilogue(const LinearOp& op, int strip, int firstRow, int rows) {
  const int width = op.gated ? kStripRows / 2 : kStripRows;
  const size_t bytes = width * bytesOf(op.output.dtype);
  for (int row = firstRow; row < firstRow + rows; ++row) {
    for (size_t line = 0; line < bytes; line += kCacheLine) {
      __builtin_prefetch(addressOf(op.output, row, strip * width) + line, 1);
      if (op.residual) __builtin_prefetch(addressOf(op.residual, row, strip * width) + line);
    }
  }
  if (op.scales.granularity != WeightScales::row) return;
  for (int panel = 0; panel < kStripPanels; ++panel) {
    __builtin_prefetch(op.scales.values.row<float>(0) + (strip + 1) * kStripRows + panel * kLanes);
  }
}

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
    if (preparesInput()) workspace.shared.reserve(sizeof(Input) * op.input.rows * preparedStride());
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
    Input decoded[kSpanColumns * kStripRows];
  };

  bool preparesInput() const { return op_.norm.kind != Norm::none || op_.input.dtype != kDTypeOf<Input>; }
  // An odd number of cache lines, so that the rows of a tile fall in different cache sets.
  int preparedStride() const {
    constexpr int kLine = kCacheLine / sizeof(Input);
    return (ceilDivide(op_.weight.columns, kLine) | 1) * kLine;
  }

  Tensor prepareInput(int rows) const {
    const int columns = op_.weight.columns;
    const Tensor prepared{workspace_.shared.as<void>(), kDTypeOf<Input>, rows, columns, preparedStride()};
    forEachRow(workspace_, rows, [&](int row, int thread) {
      float* values = workspace_.local.as<float>(thread);
      widenRow(op_.input.dtype, addressOf(op_.input, row), values, columns);
      normalizeRow(values, columns, op_.norm);
      narrowRow(prepared.dtype, values, prepared.row<Input>(row), columns);
    });
    return prepared;
  }

  static constexpr int kParts = kStepDepth / Math::kDepth;

  // Calls visit(column, panel, operand) for whole chunks, in order of depth, and fetches the next span meanwhile.
  template <typename Visit>
  [[gnu::always_inline]] static void forEachOperand(const Stored* chunks, int depth, Visit visit) {
    using Run = typename Stored::Run;
    constexpr int kRuns = Stored::kColumns / Run::kColumns;
    constexpr int kRunBytes = kStripPanels * sizeof(Stored) / kRuns;
    for (int first = 0; first < depth; first += Stored::kColumns, chunks += kStripPanels) {
      const char* ahead = reinterpret_cast<const char*>(chunks + stripLength<Stored>(kSpanColumns));
      OCTAVO_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        OCTAVO_UNROLL
        for (int line = 0; line < kRunBytes; line += kCacheLine)
          __builtin_prefetch(ahead + run * kRunBytes + line, 0, 2);
        const Run runs[kStripPanels] = {chunks[0].run(run), chunks[1].run(run), chunks[2].run(run), chunks[3].run(run)};
        OCTAVO_UNROLL
        for (int column = 0; column < Run::kColumns; column += Math::kDepth) {
          OCTAVO_UNROLL
          for (int panel = 0; panel < kStripPanels; ++panel) {
            visit(first + run * Run::kColumns + column, panel, Math::operandOf(runs[panel], column));
          }
        }
      }
    }
  }

  // A span has room for its last chunk in full.
  static void decodeSpan(const Stored* __restrict chunks, int depth, Input* __restrict decoded)
    requires Chunked<Stored>
  {
    auto* operands = reinterpret_cast<typename Math::Operand*>(decoded);
    forEachOperand(chunks, depth, [=](unsigned column, int panel, typename Math::Operand weights) {
      operands[(column / kStepDepth * kStripPanels + panel) * kParts + column % kStepDepth / Math::kDepth] = weights;
    });
  }

  // Says whether it took the product on. Its sums are those of `multiply`, to the bit.
  static bool multiplyInPlace(const Product& product, const Stored* chunks)
    requires Chunked<Stored>
  {
    if (product.rows > 1 || product.depth % Stored::kColumns != 0) return false;
    const auto* input = static_cast<const Input*>(product.input);
    Floats sums[kStripPanels] = {};
    forEachOperand(chunks, product.depth, [&](int column, int panel, typename Math::Operand weights) {
      sums[panel] = Math::accumulate(sums[panel], weights, Math::broadcast(input + column));
    });
    for (int panel = 0; panel < kStripPanels; ++panel) {
      float* target = product.sums + panel * kLanes;
      store(target, multiplyAdd(sums[panel], product.scales[panel], product.adds ? load(target) : Floats{}));
    }
    return true;
  }

  static bool multiplyInPlace(const Product& product, const Stored* span) {
    if (!std::is_same_v<Stored, Input> && product.rows > kTileRows) return false;
    multiplySpan(product, span);
    return true;
  }

  static void decodeSpan(const Stored* weights, int depth, Input* decoded) {
    for (int step = 0; step < depth * kStripRows; step += kStepElements) {
      typename Math::Operand parts[kParts];
      for (int part = 0; part < kParts; ++part) parts[part] = Math::decode(weights + step, part);
      for (int part = 0; part < kParts; ++part)
        reinterpret_cast<typename Math::Operand*>(decoded + step)[part] = parts[part];
    }
  }

  template <typename T>
  static void multiplySpan(Product product, const T* span) {
    const void* panels[kStripPanels];
    for (int panel = 0; panel < kStripPanels; ++panel) panels[panel] = span + panel * kStepElements;
    product.panels = panels;
    multiply<Math, T>(product);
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
      // Few rows decode their weights in registers. More rows share one decoding.
      if (multiplyInPlace(product, span)) continue;
      decodeSpan(span, depth, scratch.decoded);
      multiplySpan(product, scratch.decoded);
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
    return Kernel(Linear<Math, Stored>(op, workspace));
  };
  if (!isChunked(op.weight.dtype)) return withMath(op.input.dtype, op.weight.dtype, kernelOf);
  return withChunk(op.weight.dtype, [&](auto chunk) {
#ifdef OCTAVO_PAIR_MATH
    if (op.input.dtype == DType::bf16) return kernelOf(PairMath{}, chunk);
#endif
    return kernelOf(FloatMath{}, chunk);
  });
}

}  // namespace octavo::cpu::OCTAVO_ISA
