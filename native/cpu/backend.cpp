// The CPU back end. A step runs to its end inside `run`, on the caller's thread and the pool.
#include "core/backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>

#include "cpu/kernel_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace octavo {
namespace {

struct InstructionSet {
  std::string name;
  const cpu::KernelSet* kernels;
};

#ifdef __x86_64__
// Linux lends a process the tile registers only if it asks.
bool mayUseAmx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kAmxBf16 = 1 << 22;
  unsigned unused, features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kAmxBf16) != 0 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// The fastest first.
std::vector<InstructionSet> supportedInstructionSets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    if (mayUseAmx()) sets.push_back({"amx", &cpu::avx512::kKernels});
    sets.push_back({"avx512", &cpu::avx512::kKernels});
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", &cpu::avx2::kKernels});
#endif
  sets.push_back({"portable", &cpu::portable::kKernels});
  return sets;
}

InstructionSet chooseInstructionSet(const std::string& wanted) {
  std::string names;
  for (const InstructionSet& set : supportedInstructionSets()) {
    if (wanted.empty() || wanted == set.name) return set;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("this CPU has no \"" + wanted + "\" kernels, only " + names);
}

std::string processorName() {
#ifdef __x86_64__
  constexpr unsigned kFirstBrandLeaf = 0x80000002;
  unsigned words[13] = {};
  for (unsigned leaf = 0, *out = words; leaf < 3; ++leaf, out += 4) {
    __get_cpuid(kFirstBrandLeaf + leaf, out, out + 1, out + 2, out + 3);
  }
  const std::string brand = reinterpret_cast<const char*>(words);
  const size_t first = brand.find_first_not_of(' ');
  if (first != std::string::npos) return brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
#endif
  return "CPU";
}

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(const DeviceOptions& options)
      : options_(options),
        instructionSet_(chooseInstructionSet(options.kernels)),
        traits_{processorName(), instructionSet_.name},
        workspace_(options_),
        finished_(options.limits.inFlight) {
    workspace_.amx = instructionSet_.name == "amx";
    workspace_.verdicts.resize(options.limits.sequences);
    for (FinishedStep& step : finished_) step.results.resize(options.limits.outputs);
  }

  DeviceTraits traits() const override { return traits_; }
  MemoryInfo memory() const override { return machineMemory(); }
  Allocation allocate(size_t bytes) override { return allocator_.allocate(bytes); }
  size_t matrixBytes(DType dtype, int rows, int columns) const override {
    return instructionSet_.kernels->matrixBytes(dtype, rows, columns);
  }
  void upload(void* target, const void* source, size_t bytes) override { std::memcpy(target, source, bytes); }
  void download(void* target, const void* source, size_t bytes) override { std::memcpy(target, source, bytes); }

  std::unique_ptr<Program> compile(std::vector<Op> ops, const StepLimits&, bool) override {
    auto program = std::make_unique<KernelList>(*this);
    bool sampled = false;
    for (const Op& op : ops) {
      sampled |= std::holds_alternative<SampleOp>(op);
      (sampled ? program->tail : program->head).push_back(instructionSet_.kernels->compile(op, workspace_));
    }
    return program;
  }

  double wait(Result* results, int count) override {
    const FinishedStep& step = finished_[waited_++ % finished_.size()];
    std::copy_n(step.results.begin(), count, results);
    return step.milliseconds;
  }

 private:
  struct FinishedStep {
    std::vector<Result> results;
    double milliseconds = 0;
  };

  struct KernelList : Program {
    explicit KernelList(CpuBackend& owner) : backend(owner) {}
    void run(const Step& step) override {
      backend.startedAt_ = std::chrono::steady_clock::now();
      const Step& exact = backend.rewind(step, step.words);
      for (const cpu::Kernel& kernel : head) kernel(exact);
      if (step.lateWords == 0) resume(step);
    }
    void resume(const Step& step) override { backend.finish(tail, backend.rewind(step, step.words + step.lateWords)); }
    CpuBackend& backend;
    std::vector<cpu::Kernel> head, tail;  // The tail starts at the first sample op.
  };

  // The step, or a copy of its first `words` without the drafts that were rejected.
  const Step& rewind(const Step& step, int words) {
    if (!awaitsVerdicts(step)) return step;
    rewound_.assign(step.at(0), step.at(words));
    Step& copy = *reinterpret_cast<Step*>(rewound_.data());
    for (int index = 0; index < step.sequences; ++index) rewindSequence(copy, index, workspace_.verdicts.data());
    return copy;
  }

  void finish(const std::vector<cpu::Kernel>& kernels, const Step& step) {
    FinishedStep& record = finished_[started_ % finished_.size()];
    workspace_.results = record.results.data();
    for (const cpu::Kernel& kernel : kernels) kernel(step);
    record.milliseconds =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - startedAt_).count();
    ++started_;
  }

  DeviceOptions options_;
  InstructionSet instructionSet_;
  DeviceTraits traits_;
  PageAllocator allocator_;
  cpu::Workspace workspace_;
  std::vector<FinishedStep> finished_;
  std::vector<int32_t> rewound_;
  std::chrono::steady_clock::time_point startedAt_;
  size_t started_ = 0;
  size_t waited_ = 0;
};

}  // namespace

std::unique_ptr<Backend> openCpu(const DeviceOptions& options) { return std::make_unique<CpuBackend>(options); }

}  // namespace octavo
