// Experts for any number of rows: plan, dispatch, multiply, prepare, multiply, combine.
#include "cuda/experts/grouped/planner.cuh"
#include "cuda/experts/grouped/rows.cuh"

namespace octavo::cuda::experts {
namespace {

bool quantizes(const ExpertsOp& op, const ExpertStack& stack) {
  return op.quantize && stack.weight.dtype != DType::bf16;
}

bool usesWarpgroups(const Context& context, const ExpertsOp& op, const ExpertStack& stack) {
  return context.hopper && (stack.weight.dtype == DType::bf16 || quantizes(op, stack));
}

// Room for most members' picks if the routing is even. Narrower batches leave more of the ring to the weights.
int batchSlotsFor(const ExpertsOp& op, int rows) {
  const int expected = op.routedCount > 0 ? rows * op.routing.chosen / op.routing.experts : rows;
  return expected <= 16    ? kBatchMultiple
         : expected <= 40  ? kNarrowBatch
         : expected <= 96  ? 128
         : expected <= 160 ? 192
                           : kWidestBatch;
}

// The scratch memory of a step of `rows` rows, however they are routed.
struct Buffers {
  Buffers(const ExpertsOp& op, int rows, int batchSlots, void* memory) : start_(reinterpret_cast<uintptr_t>(memory)) {
    const int picks = rows * std::min(op.picks(), op.members()), members = std::min(picks, op.members());
    slots_ = roundUp(picks + members * (kSlotMultiple - 1), kSlotMultiple);
    mostBatches = members + (picks - members) / batchSlots;
    plan = {take<Totals>(1), take<int>(op.members()), take<Batch>(mostBatches), take<PlacedPick>(rows * op.picks()),
            batchSlots};
    const SlotInputs inner = takeInputs(op, op.down);
    // The second product overwrites the first one's operands.
    const size_t reused = bytes;
    const SlotInputs tokens = takeInputs(op, op.gateUp);
    gateUp = {op.gateUp, op.gateUpRows(), true, plan, tokens, takeSlabs(op.gateUpRows(), kTileRowBytes / 2)};
    const size_t firstEnd = std::exchange(bytes, reused);
    down = {op.down, op.downRows(), false, plan, inner, takeSlabs(op.downRows() * sizeof(bf16), kTileRowBytes)};
    bytes = std::max(bytes, firstEnd);
  }

  size_t bytes = kCounterBytes;
  int mostBatches;
  Plan plan;
  GroupedProduct gateUp, down;

 private:
  template <typename T>
  T* take(size_t count) {
    return reinterpret_cast<T*>(start_ + std::exchange(bytes, roundUp<size_t>(bytes + count * sizeof(T), 1024)));
  }

  Slabs takeSlabs(int slotBytes, int rowBytes) { return {take<uint8_t>(size_t(slots_) * slotBytes), slots_, rowBytes}; }

  SlotInputs takeInputs(const ExpertsOp& op, const ExpertStack& stack) {
    const int columns =
        roundUp(stack.weight.columns, stack.weight.dtype == DType::bf16 ? kTileRowBytes / 2 : kTileRowBytes);
    if (!quantizes(op, stack)) return {takeSlabs(columns * sizeof(bf16), kTileRowBytes), nullptr, columns};
    return {takeSlabs(columns, kTileRowBytes), take<float>(slots_), columns, stack.weight.dtype == DType::fp4};
  }

  uintptr_t start_;
  int slots_;
};

}  // namespace

RowLaunch compileGrouped(Context& context, const ExpertsOp& op) {
  const auto compileProduct = [&](const ExpertStack& stack, bool gated) {
    return usesWarpgroups(context, op, stack) ? compileWarpgroupProduct(context, stack, gated)
                                              : compileGenericProduct(context, stack);
  };
  const ProductLaunch gateUp = compileProduct(op.gateUp, true), down = compileProduct(op.down, false);
  const bool wide = usesWarpgroups(context, op, op.gateUp) && usesWarpgroups(context, op, op.down);
  const int dispatchThreads = roundUp(ceilDivide(op.input.columns, kDispatchRuns * kRun), kWarp);
  require(dispatchThreads <= kMostDispatchThreads, "experts can have at most 16384 inputs");
  context.load(planBatches), context.load(dispatchTokens), context.load(prepareInner), context.load(combineProducts);
  const Allocation memory =
      context.scratch(Scratch::experts, Buffers(op, op.input.rows, kBatchMultiple, nullptr).bytes);

  return [&context, op, gateUp, down, wide, dispatchThreads, memory](int rows) {
    const Buffers buffers(op, rows, std::min(batchSlotsFor(op, rows), wide ? kWidestBatch : kNarrowBatch),
                          memory.get());
    const Plan& plan = buffers.plan;
    const Slabs& inner = buffers.gateUp.outputs;
    const bool narrow = plan.batchSlots <= kNarrowBatch;
    // Few enough to wait beside a narrow product, so that the next can start.
    const int innerBlocks = std::min(inner.slots / kRowWarps, narrow ? 4 * context.multiprocessors : INT_MAX);
    const int combineBlocks = rows * ceilDivide(op.output.columns, kRowThreads * kRun);
    context.launch(planBatches, {dim3(ceilDivide(rows, kPlannerWarps)), kPlannerThreads}, op, context.step,
                   static_cast<Counters*>(memory.get()), plan);
    context.launch(dispatchTokens, {dim3(rows), dispatchThreads}, op, context.step, plan, buffers.gateUp.inputs);
    gateUp(buffers.gateUp, buffers.mostBatches);
    context.launch(prepareInner, {dim3(innerBlocks), kRowThreads}, plan, inner, op.down.weight.columns,
                   buffers.down.inputs);
    down(buffers.down, buffers.mostBatches);
    context.launch(combineProducts, {dim3(combineBlocks), kRowThreads}, op, context.step, plan, buffers.down.outputs);
  };
}

}  // namespace octavo::cuda::experts
