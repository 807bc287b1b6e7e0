// Picks a linear's kernels, and gives them an input that they can multiply.
#include "cuda/linear/kernels.h"

namespace octavo::cuda {
namespace {

struct PreparedLinear {
  LinearOp op;  // reads the prepared input
  InputScales scales;
  RowLaunch prepare;
};

PreparedLinear prepareInput(Context& context, const LinearOp& op) {
  const auto granularity = op.quantize.granularity;
  const bool reordered = op.weight.dtype == DType::fp4 && granularity != InputQuantization::none;
  const int columns = reordered ? roundUp(op.weight.columns, kScaleColumns) : op.weight.columns;
  Tensor input{nullptr, granularity == InputQuantization::none ? DType::bf16 : DType::f8, op.input.rows, columns,
               roundUp(columns, 128)};
  const Allocation inputMemory =
      context.scratch(Scratch::linearInput, size_t(input.rows) * input.stride * bytesOf(input.dtype));
  input.data = inputMemory.get();

  const size_t scaleCount = granularity == InputQuantization::token ? input.rows
                            : granularity == InputQuantization::vector
                                ? vectorScaleIndex(input, false, input.stride / kScaleColumns, 0)
                                : 0;
  const Allocation scaleMemory =
      scaleCount > 0 ? context.scratch(Scratch::linearInputScales, (scaleCount + kInputScalePadding) * sizeof(float))
                     : nullptr;
  const auto scales = static_cast<InputScales>(scaleMemory.get());

  LinearOp prepared = op;
  prepared.input = input;
  prepared.norm = {};
  const RowLaunch launch = compileInputPreparation(context, op, input, scales);
  return {prepared, scales, [launch, inputMemory, scaleMemory](int rows) { launch(rows); }};
}

RowLaunch inSequence(RowLaunch first, RowLaunch second) {
  if (!first) return second;
  return [first, second](int rows) { first(rows), second(rows); };
}

RowLaunch compileFewRows(Context& context, const LinearOp& op) {
  if (op.norm.kind == Norm::none || op.weight.columns <= kWidestStreamedNorm) {
    return compileStreamedGemm(context, op);
  }
  const PreparedLinear linear = prepareInput(context, op);
  return inSequence(linear.prepare, compileStreamedGemm(context, linear.op));
}

RowLaunch compileManyRows(Context& context, const LinearOp& op) {
  const bool quantizes = op.quantize.granularity != InputQuantization::none && op.input.dtype != DType::f8;
  const PreparedLinear linear =
      quantizes || op.norm.kind != Norm::none ? prepareInput(context, op) : PreparedLinear{op};
  const bool warpgroups = context.hopper && (linear.op.input.dtype == DType::f8) == (op.weight.dtype != DType::bf16);
  return inSequence(linear.prepare, warpgroups ? compileWarpgroupGemm(context, linear.op, linear.scales)
                                               : compileGenericGemm(context, linear.op));
}

}  // namespace

Launch compile(Context& context, const LinearOp& op) {
  require(op.input.dtype == DType::bf16 || op.input.dtype == DType::f8, "activations must be bf16");
  require(!op.residual || op.residual.dtype == DType::bf16, "a residual must be bf16");
  // The two kernels sum in different orders.
  const bool streams = op.quantize.granularity == InputQuantization::none && !context.deterministic;
  const RowLaunch few = streams ? compileFewRows(context, op) : nullptr;
  const RowLaunch many = !streams || op.input.rows > kStreamedRows ? compileManyRows(context, op) : nullptr;
  return [few, many, extent = op.extent](const StepShape& shape) {
    const int rows = shape.rowsOf(extent);
    if (rows > 0) (few && rows <= kStreamedRows ? few : many)(rows);
  };
}

}  // namespace octavo::cuda
