// NativeDevice of src/program/addon.ts. Node destroys it when it is collected, or when its thread ends.
#pragma once

#include <deque>

#include "addon/check_step.h"
#include "addon/views.h"
#include "core/backend.h"

namespace octavo {

class Device : public Napi::ObjectWrap<Device> {
 public:
  static Napi::Function define(Napi::Env env);
  explicit Device(const Napi::CallbackInfo& call);

 private:
  struct CompiledProgram {
    std::unique_ptr<Program> program;
    StepBounds bounds;
    std::unordered_set<size_t> buffers;
  };

  Napi::Value traits(const Napi::CallbackInfo& call);
  Napi::Value memory(const Napi::CallbackInfo& call);
  Napi::Value allocate(const Napi::CallbackInfo& call);
  Napi::Value allocateMatrix(const Napi::CallbackInfo& call);
  void free(const Napi::CallbackInfo& call);
  void pin(const Napi::CallbackInfo& call);
  void upload(const Napi::CallbackInfo& call);
  void download(const Napi::CallbackInfo& call);
  Napi::Value compile(const Napi::CallbackInfo& call);
  void release(const Napi::CallbackInfo& call);
  void run(const Napi::CallbackInfo& call);
  void resume(const Napi::CallbackInfo& call);
  Napi::Value wait(const Napi::CallbackInfo& call);
  void close(const Napi::CallbackInfo& call);

  Backend& backend() const;
  Group readGroup(const Fields& group, bool cuda);
  Napi::Value addBuffer(size_t bytes, Matrix matrix);
  char* addressToCopy(const Napi::CallbackInfo& call, size_t bytes) const;
  size_t programId(Napi::Value value) const;
  const Step& copyStep(Napi::Value value, const StepBounds& bounds);

  // Members are destroyed from the last to the first, and each may use those above it.
  std::vector<Napi::ObjectReference> groupStates_;
  Napi::ObjectReference abortWord_;
  DeviceOptions options_;
  std::unique_ptr<Backend> backend_;
  Napi::ObjectReference pinnedArray_;
  Allocation pinned_;
  Buffers buffers_;
  std::unordered_map<size_t, CompiledProgram> programs_;

  size_t nextId_ = 1;
  std::vector<int32_t> step_;
  size_t pausedProgram_ = 0;      // Whose step lacks its late words; 0 for none.
  std::deque<int> resultCounts_;  // One for each step in flight.
};

}  // namespace octavo
