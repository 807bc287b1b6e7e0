#include "cuda/step_queue.h"

#include <algorithm>
#include <cstring>

#include "cuda/ptx.cuh"

namespace octavo::cuda {
namespace {

constexpr int kFetchThreads = 128;

struct Transfer {
  uint4* target;
  const uint4* source;
  int chunks;
};

Transfer transferOf(const Allocation& target, const Allocation& source, size_t bytes) {
  return {static_cast<uint4*>(target.get()), static_cast<const uint4*>(source.get()),
          static_cast<int>(ceilDivide(bytes, sizeof(uint4)))};
}

// A chunk a thread, so that the whole step costs one trip over the bus.
__global__ void fetch(Transfer plan, Transfer step) {
  letNextKernelStart();
  const int index = blockIdx.x * kFetchThreads + threadIdx.x;
  const Transfer transfer = index < plan.chunks ? plan : step;
  const int chunk = index < plan.chunks ? index : index - plan.chunks;
  if (chunk < transfer.chunks) transfer.target[chunk] = transfer.source[chunk];
}

__global__ void rewindStep(Step* step, const Verdicts* verdicts) {
  awaitEarlierKernels();
  const int index = blockIdx.x * kFetchThreads + threadIdx.x;
  if (index < step->sequences) rewindSequence(*step, index, verdicts);
}

Allocation allocatePinned(size_t bytes) {
  void* address = nullptr;
  check(cudaHostAlloc(&address, roundUp(bytes, sizeof(uint4)), cudaHostAllocMapped), "pinning memory");
  return {address, cudaFreeHost};
}

std::shared_ptr<CUevent_st> createEvent(unsigned flags = cudaEventDefault) {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return {event, cudaEventDestroy};
}

std::shared_ptr<CUstream_st> createStream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

bool isDone(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) return false;
  check(status, "running a step");
  return true;
}

size_t planBytes(int workCount) { return sizeof(StepPlan) + workCount * sizeof(AttentionWork); }

}  // namespace

StepQueue::StepQueue(Context& context)
    : context_(context),
      lateStream_(createStream()),
      lateWordsLanded_(createEvent(cudaEventDisableTiming)),
      slots_(context.limits.inFlight + 1) {
  const StepLimits& limits = context.limits;
  const int mostWork = limits.tokens + kMostSpareRounds * context.multiprocessors;
  const size_t stepBytes = sizeof(Step) + limits.words * sizeof(int32_t);
  devicePlan_ = context.allocate(planBytes(mostWork));
  deviceStep_ = context.allocate(stepBytes);
  deviceLateWords_ = context.allocate(stepBytes);
  verdicts_ = context.allocate(limits.sequences * sizeof(Verdicts));
  context.plan = static_cast<const StepPlan*>(devicePlan_.get());
  context.step = static_cast<const Step*>(deviceStep_.get());
  for (Slot& slot : slots_) {
    slot = {allocatePinned(planBytes(mostWork)), allocatePinned(stepBytes),
            allocatePinned((limits.outputs + 1) * sizeof(Result)), createEvent(), createEvent()};
  }
  context.load(fetch);
  context.load(rewindStep);
}

StepShape StepQueue::begin(const Step& step, AttentionBudget budget) {
  Slot& next = slot(begun_);
  auto& plan = *static_cast<StepPlan*>(next.plan.get());
  plan.results = static_cast<Result*>(next.results.get());
  plan.verdicts = static_cast<Verdicts*>(verdicts_.get());
  plan.lateWords = static_cast<const uint32_t*>(deviceLateWords_.get());
  const StepShape shape = planStep(step, budget, plan);
  const size_t stepBytes = std::max(sizeof(Step), step.words * sizeof(int32_t));
  std::memcpy(next.step.get(), &step, stepBytes);

  const Transfer planTransfer = transferOf(devicePlan_, next.plan, planBytes(shape.decodeCount + shape.prefillCount));
  const Transfer stepTransfer = transferOf(deviceStep_, next.step, stepBytes);
  // Each event in the stream idles the card for a microsecond or two.
  next.queued = begun_ > taken_ && !isDone(slot(begun_ - 1).ended.get());
  if (!next.queued) check(cudaEventRecord(next.started.get(), context_.stream), "starting a step");
  context_.fence();
  context_.launch(fetch, {dim3(ceilDivide(planTransfer.chunks + stepTransfer.chunks, kFetchThreads)), kFetchThreads},
                  planTransfer, stepTransfer);
  if (awaitsVerdicts(step)) {
    context_.launch(rewindStep, {dim3(ceilDivide(step.sequences, kFetchThreads)), kFetchThreads},
                    static_cast<Step*>(deviceStep_.get()), plan.verdicts);
  }
  context_.fence();
  return shape;
}

// A copy engine brings them while the forward pass runs, once the step before has done with its own.
void StepQueue::addLateWords(const Step& step) {
  if (step.lateWords == 0) return;
  constexpr const char* kDoing = "sending masks";
  int32_t* pinned = static_cast<int32_t*>(slot(begun_).step.get()) + step.words;
  std::copy_n(step.at(step.words), step.lateWords, pinned);
  check(cudaStreamWaitEvent(lateStream_.get(), slot(begun_ + slots_.size() - 1).ended.get()), kDoing);
  check(cudaMemcpyAsync(deviceLateWords_.get(), pinned, step.lateWords * sizeof(int32_t), cudaMemcpyHostToDevice,
                        lateStream_.get()),
        kDoing);
  check(cudaEventRecord(lateWordsLanded_.get(), lateStream_.get()), kDoing);
  check(cudaStreamWaitEvent(context_.stream, lateWordsLanded_.get()), kDoing);
  context_.fence();
}

void StepQueue::end() { check(cudaEventRecord(slot(begun_++).ended.get(), context_.stream), "ending a step"); }

bool StepQueue::oldestIsDone() const { return isDone(slots_[taken_ % slots_.size()].ended.get()); }

double StepQueue::take(Result* results, int count) {
  const Slot& oldest = slot(taken_);
  const Event& started = oldest.queued ? slot(taken_ - 1).ended : oldest.started;
  taken_++;
  if (count > 0) std::memcpy(results, oldest.results.get(), count * sizeof(Result));
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, started.get(), oldest.ended.get()), "timing a step");
  return milliseconds;
}

}  // namespace octavo::cuda
