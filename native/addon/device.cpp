#include "addon/device.h"

#include "addon/read_op.h"
#include "collectives/shared_group.h"

namespace octavo {

constexpr const char* kDeviceKinds[] = {"cpu", "cuda"};
constexpr int kMostThreads = 1024;

Napi::Function Device::define(Napi::Env env) {
  return DefineClass(
      env, "Device",
      {InstanceMethod<&Device::traits>("traits"), InstanceMethod<&Device::memory>("memory"),
       InstanceMethod<&Device::allocate>("allocate"), InstanceMethod<&Device::allocateMatrix>("allocateMatrix"),
       InstanceMethod<&Device::free>("free"), InstanceMethod<&Device::pin>("pin"),
       InstanceMethod<&Device::upload>("upload"), InstanceMethod<&Device::download>("download"),
       InstanceMethod<&Device::compile>("compile"), InstanceMethod<&Device::release>("release"),
       InstanceMethod<&Device::run>("run"), InstanceMethod<&Device::resume>("resume"),
       InstanceMethod<&Device::wait>("wait"), InstanceMethod<&Device::close>("close")});
}

Device::Device(const Napi::CallbackInfo& call) : ObjectWrap(call) {
  PropertyNames names;
  const Fields options(call[0], "options", names);
  const bool cuda = options.choice("kind", kDeviceKinds) == 1;
  const Fields limits = options.object("limits");
  options_.limits = {limits.count("tokens"), limits.count("sequences"), limits.count("outputs"), limits.count("words")};
  if (limits.has("inFlight")) options_.limits.inFlight = std::max(1, limits.count("inFlight"));
  if (options.has("index")) options_.index = options.count("index");
  if (options.has("threads")) options_.threads = options.count("threads");
  require(options_.threads >= 1 && options_.threads <= kMostThreads, "threads must be from 1 to ", kMostThreads);
  options_.kernels = options.optionalText("kernels");
  options_.deterministic = options.has("deterministic") && options.flag("deterministic");
  for (const GroupName group : {kTensorGroup, kPipelineGroup}) {
    if (!options.has("groups") || !options.object("groups").has(kGroupNames[group])) continue;
    options_.groups[group] = readGroup(options.object("groups").object(kGroupNames[group]), cuda);
  }
  options_.ncclLibrary = options.optionalText("ncclLibrary");
  options_.ncclHostId = options.optionalText("ncclHostId");
  if (options.has("abort")) {
    const auto words = readWords(options["abort"], "abort");
    require(!words.empty(), "abort must hold a word");
    options_.abort = reinterpret_cast<const std::atomic<int32_t>*>(words.data());
    abortWord_ = Napi::Persistent(options["abort"].As<Napi::Object>());
  }
  backend_ = cuda ? openCuda(options_) : openCpu(options_);
}

Group Device::readGroup(const Fields& fields, bool cuda) {
  Group group{.rank = fields.count("rank"), .size = fields.count("size")};
  require(group.rank < group.size, "there is no rank ", group.rank, " in a group of ", group.size);
  if (group.size == 1) return group;
  if (cuda) {
    const auto id = readBytes(fields["ncclId"], "ncclId");
    group.ncclId.assign(id.begin(), id.end());
    return group;
  }
  if (fields.has("sockets")) {
    const auto sockets = readWords(fields["sockets"], "sockets");
    require(std::ssize(sockets) == group.size, "the group needs a socket for each rank");
    group.sockets.assign(sockets.begin(), sockets.end());
    return group;
  }
  const auto state = readBytes(fields["state"], "the group's state");
  require(state.size() >= SharedGroup::kStateBytes && reinterpret_cast<uintptr_t>(state.data()) % 8 == 0,
          "the group's state must be groupStateBytes long, and start on an 8-byte boundary");
  group.state = state.data();
  groupStates_.push_back(Napi::Persistent(fields["state"].As<Napi::Object>()));
  return group;
}

Backend& Device::backend() const {
  require(backend_ != nullptr, "the device is closed");
  return *backend_;
}

Napi::Value Device::traits(const Napi::CallbackInfo&) {
  const DeviceTraits traits = backend().traits();
  auto result = Napi::Object::New(Env());
  result["name"] = traits.name;
  result["kernels"] = traits.kernels;
  result["fp8Activations"] = traits.fp8Activations;
  result["wideActivationRows"] = traits.wideActivationRows;
  result["graphs"] = traits.graphs;
  return result;
}

Napi::Value Device::memory(const Napi::CallbackInfo&) {
  const MemoryInfo memory = backend().memory();
  auto result = Napi::Object::New(Env());
  result["freeBytes"] = static_cast<double>(memory.freeBytes);
  result["totalBytes"] = static_cast<double>(memory.totalBytes);
  return result;
}

Napi::Value Device::addBuffer(size_t bytes, Matrix matrix) {
  Allocation memory = backend().allocate(std::max<size_t>(bytes, 1));
  if (matrix.rows > 0) matrix.data = memory.get();
  buffers_.emplace(nextId_, Buffer{std::move(memory), bytes, matrix});
  return Napi::Number::New(Env(), nextId_++);
}

Napi::Value Device::allocate(const Napi::CallbackInfo& call) {
  return addBuffer(readSize(Env(), call[0], "bytes"), {});
}

Napi::Value Device::allocateMatrix(const Napi::CallbackInfo& call) {
  const Matrix matrix{nullptr, static_cast<DType>(readChoice(Env(), call[0], "dtype", kDTypeNames)),
                      readCount(Env(), call[1], "rows"), readCount(Env(), call[2], "columns")};
  require(matrix.dtype != DType::i32 && matrix.dtype != DType::u8, "a matrix cannot be i32 or u8");
  require(
      matrix.rows > 0 && matrix.rows % kMatrixRowMultiple == 0 && matrix.columns > 0 && matrix.columns % kRowGroup == 0,
      "a matrix needs a positive multiple of 16 rows and of 8 columns, not ", matrix.rows, " x ", matrix.columns);
  return addBuffer(backend().matrixBytes(matrix.dtype, matrix.rows, matrix.columns), matrix);
}

void Device::free(const Napi::CallbackInfo& call) {
  backend();
  const size_t id = readSize(Env(), call[0], "buffer");
  findBuffer(buffers_, id);
  for (auto& [_, compiled] : programs_) {
    if (compiled.buffers.contains(id)) compiled.program.reset();
  }
  buffers_.erase(id);
}

char* Device::addressToCopy(const Napi::CallbackInfo& call, size_t bytes) const {
  const Buffer& buffer = findBuffer(buffers_, readSize(Env(), call[0], "buffer"));
  const size_t offset = readSize(Env(), call[1], "offset");
  require(offset + bytes <= buffer.bytes, "the copy ends at byte ", offset + bytes, " of a buffer of ", buffer.bytes);
  return static_cast<char*>(buffer.memory.get()) + offset;
}

void Device::pin(const Napi::CallbackInfo& call) {
  Backend& device = backend();
  pinned_.reset();
  pinnedArray_.Reset();
  if (call[0].IsUndefined()) return;
  const auto bytes = readBytes(call[0], "array");
  pinned_ = device.pin(bytes.data(), bytes.size());
  pinnedArray_ = Napi::Persistent(call[0].As<Napi::Object>());
}

void Device::upload(const Napi::CallbackInfo& call) {
  Backend& device = backend();
  const auto source = readBytes(call[2], "source");
  char* target = addressToCopy(call, source.size());
  if (!source.empty()) device.upload(target, source.data(), source.size());
}

void Device::download(const Napi::CallbackInfo& call) {
  Backend& device = backend();
  const auto target = readBytes(call[2], "target");
  const char* source = addressToCopy(call, target.size());
  if (!target.empty()) device.download(target.data(), source, target.size());
}

Napi::Value Device::compile(const Napi::CallbackInfo& call) {
  const DeviceTraits traits = backend().traits();
  PropertyNames names;
  require(call[0].IsArray(), "ops must be an array");
  const auto list = call[0].As<Napi::Array>();
  const bool capture = Fields(call[1], "options", names).flag("capture");
  require(!capture || traits.graphs, "this device cannot capture programs");

  Views views(buffers_);
  StepBounds bounds(options_.limits, capture);
  std::vector<Op> ops;
  for (uint32_t index = 0; index < list.Length(); ++index) {
    std::string_view kind = "unknown";
    try {
      const Fields fields(list[index], "an op", names);
      kind = kindOf(fields);
      ops.push_back(readOp(kind, fields, views, {traits, options_.groups}));
    } catch (const std::invalid_argument& error) {
      refuse("op ", index, " (", kind, "): ", error.what());
    }
    bounds.cover(ops.back());
  }
  auto program = backend().compile(std::move(ops), bounds.capacity(), capture);
  programs_.emplace(nextId_, CompiledProgram{std::move(program), bounds, views.usedBuffers()});
  return Napi::Number::New(Env(), nextId_++);
}

size_t Device::programId(Napi::Value value) const {
  backend();
  const size_t id = readSize(Env(), value, "program");
  require(programs_.contains(id), "there is no program ", id);
  return id;
}

void Device::release(const Napi::CallbackInfo& call) { programs_.erase(programId(call[0])); }

// The check is made on a copy, as another thread may write to the original.
const Step& Device::copyStep(Napi::Value value, const StepBounds& bounds) {
  const auto words = readWords(value, "step");
  const int length = words.empty() ? 0 : words[0];
  require(length >= kHeaderWords && static_cast<size_t>(length) <= words.size(), "step: it claims ", length,
          " words, in an array of ", words.size());
  step_.assign(words.begin(), words.begin() + length);
  step_[0] = length;
  const auto& step = *reinterpret_cast<const Step*>(step_.data());
  bounds.check(step);
  return step;
}

void Device::run(const Napi::CallbackInfo& call) {
  static constexpr Step kNoStep{.words = kHeaderWords};
  const size_t id = programId(call[0]);
  const CompiledProgram& compiled = programs_.at(id);
  require(pausedProgram_ == 0, "the last step has not been resumed");
  require(compiled.program != nullptr, "the program uses a buffer that was freed");
  require(std::ssize(resultCounts_) < options_.limits.inFlight, options_.limits.inFlight,
          " steps are already in flight");
  const Step& step = compiled.bounds.needsStep() ? copyStep(call[1], compiled.bounds) : kNoStep;
  compiled.program->run(step);
  resultCounts_.push_back(compiled.bounds.samples() ? step.outputs : 0);
  if (step.lateWords > 0) pausedProgram_ = id;
}

void Device::resume(const Napi::CallbackInfo& call) {
  const auto paused = programs_.find(pausedProgram_);
  require(paused != programs_.end() && paused->second.program, "no step can be resumed");
  const auto step = [&]() -> const Step& { return *reinterpret_cast<const Step*>(step_.data()); };
  const auto words = readWords(call[0], "the late words");
  require(std::ssize(words) == step().lateWords, "the step expects ", step().lateWords, " late words, not ",
          words.size());
  step_.insert(step_.end(), words.begin(), words.end());
  pausedProgram_ = 0;
  paused->second.program->resume(step());
}

Napi::Value Device::wait(const Napi::CallbackInfo& call) {
  Backend& device = backend();
  require(!resultCounts_.empty(), "no step is in flight");
  require(pausedProgram_ == 0 || resultCounts_.size() > 1, "the step has not been resumed");
  std::span<int32_t> results;
  int count = 0;
  if (!call[0].IsUndefined()) {
    results = readWords(call[0], "results");
    count = resultCounts_.front();
    require(results.size_bytes() >= count * sizeof(Result), "results has no room for ", count, " outputs");
  }
  resultCounts_.pop_front();
  return Napi::Number::New(Env(), device.wait(reinterpret_cast<Result*>(results.data()), count));
}

void Device::close(const Napi::CallbackInfo&) {
  programs_.clear();
  buffers_.clear();
  pinned_.reset();
  backend_.reset();
}

}  // namespace octavo
