#include "cuda/program.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cuda/compile.h"

namespace octavo::cuda {
namespace {

bool isCollective(const Op& op) {
  return std::visit([](const auto& specific) { return requires { GroupName{specific.group}; }; }, op);
}

// A graph is captured for a full step of single rows.
StepShape graphShapeOf(const StepLimits& capacity) {
  const int sequences = std::min(capacity.tokens, capacity.sequences);
  return {.tokens = capacity.tokens, .outputs = capacity.outputs, .decodeCount = sequences, .decodeSpans = sequences};
}

// Ranks with unequal heads may disagree on leaving the graph. What they all compute must still round alike, so only
// attention is then sized by the step.
Launch sizedAsInGraph(const Op& op, Launch launch, const StepShape& shape) {
  if (std::holds_alternative<AttentionOp>(op)) return launch;
  return [launch = std::move(launch), shape](const StepShape&) { launch(shape); };
}

// The graph keeps the launches, which own its scratch memory.
Launch captureGraph(Context& context, std::vector<Launch> launches, const StepShape& shape) {
  // Thread-local, or one rank's capture would forbid the calls of another.
  check(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeThreadLocal), "capturing a graph");
  cudaGraph_t graph = nullptr;
  try {
    context.fence();
    for (const Launch& launch : launches) launch(shape);
  } catch (...) {
    if (cudaStreamEndCapture(context.stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(context.stream, &graph), "capturing a graph");
  const std::shared_ptr<CUgraph_st> captured(graph, cudaGraphDestroy);
  cudaGraphExec_t instance;
  check(cudaGraphInstantiate(&instance, graph), "instantiating a graph");
  const std::shared_ptr<CUgraphExec_st> executable(instance, cudaGraphExecDestroy);
  check(cudaGraphUpload(instance, context.stream), "uploading a graph");
  return [&context, executable, launches = std::move(launches)](const StepShape& step) {
    // A step whose sequences share long prefixes takes kernels that the graph lacks.
    if (step.appends) {
      for (const Launch& launch : launches) launch(step);
      return;
    }
    check(cudaGraphLaunch(executable.get(), context.stream), "launching a graph");
    context.fence();
  };
}

class CudaProgram final : public Program {
 public:
  CudaProgram(StepQueue& queue, std::vector<Launch> head, std::vector<Launch> tail, AttentionBudget budget)
      : queue_(queue), head_(std::move(head)), tail_(std::move(tail)), budget_(budget) {}

  void run(const Step& step) override {
    shape_ = queue_.begin(step, budget_);
    for (const Launch& launch : head_) launch(shape_);
    if (step.lateWords == 0) resume(step);
  }

  void resume(const Step& step) override {
    shape_.step = &step;  // It may have moved to make room for its late words.
    queue_.addLateWords(step);
    for (const Launch& launch : tail_) launch(shape_);
    queue_.end();
  }

 private:
  StepQueue& queue_;
  const std::vector<Launch> head_, tail_;  // The tail starts at the first sample op.
  const AttentionBudget budget_;
  StepShape shape_;
};

}  // namespace

std::unique_ptr<Program> compileProgram(Context& context, StepQueue& queue, const std::vector<Op>& ops,
                                        const StepLimits& capacity, bool capture) {
  AttentionBudget budget{context.multiprocessors, context.deterministic};
  for (const Op& op : ops) {
    if (auto* attention = std::get_if<AttentionOp>(&op)) budget.include(budgetOf(context, *attention));
  }
  const StepShape graphShape = graphShapeOf(capacity);

  // NCCL inside graphs can deadlock when ranks are threads, so collectives stay outside.
  const auto compileOp = [&](const auto& specific) { return compile(context, specific); };
  const auto compileRun = [&](std::span<const Op> run) {
    std::vector<Launch> launches, uncaptured;
    const auto closeGraph = [&] {
      if (!uncaptured.empty()) launches.push_back(captureGraph(context, std::exchange(uncaptured, {}), graphShape));
    };
    for (const Op& op : run) {
      // One or two kernels start sooner than a graph of them.
      const bool captured = capture && !isCollective(op) && run.size() > 2;
      if (captured) {
        uncaptured.push_back(sizedAsInGraph(op, std::visit(compileOp, op), graphShape));
      } else {
        closeGraph();
        launches.push_back(std::visit(compileOp, op));
      }
    }
    closeGraph();
    return launches;
  };
  const auto sample = std::ranges::find_if(ops, [](const Op& op) { return std::holds_alternative<SampleOp>(op); });
  auto head = compileRun({ops.begin(), sample});
  return std::make_unique<CudaProgram>(queue, std::move(head), compileRun({sample, ops.end()}), budget);
}

}  // namespace octavo::cuda
