// The Addon of src/program/addon.ts. Each thread that loads it gets exports of its own.
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "addon/device.h"
#include "collectives/shared_group.h"

namespace {

Napi::Value probeCuda(const Napi::CallbackInfo& call) {
  auto probe = Napi::Object::New(call.Env());
  auto cards = Napi::Array::New(call.Env());
  probe["cards"] = cards;
  try {
    for (const octavo::CudaCard& card : octavo::listCudaCards()) {
      auto entry = Napi::Object::New(call.Env());
      entry["name"] = card.name;
      entry["capability"] = card.capability;
      entry["memoryBytes"] = static_cast<double>(card.memoryBytes);
      cards[cards.Length()] = entry;
    }
  } catch (const std::exception& error) {
    probe["reason"] = error.what();
  }
  return probe;
}

Napi::Value createNcclId(const Napi::CallbackInfo& call) {
  octavo::require(call[0].IsString(), "library must be a string");
  const std::vector<uint8_t> id = octavo::createNcclId(call[0].As<Napi::String>());
  auto bytes = Napi::Uint8Array::New(call.Env(), id.size());
  std::ranges::copy(id, bytes.Data());
  return bytes;
}

// Node can use a socket pair, but has no call that makes one.
Napi::Value createSocketPair(const Napi::CallbackInfo& call) {
  auto sockets = Napi::Int32Array::New(call.Env(), 2);
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.Data()) != 0) {
    throw std::runtime_error(std::string("cannot make sockets between ranks: ") + std::strerror(errno));
  }
  return sockets;
}

// Unlike process.exit, it does not wait for a worker that is stuck in a native call.
void exitProcess(const Napi::CallbackInfo& call) { std::_Exit(octavo::readCount(call.Env(), call[0], "code")); }

Napi::Object initialize(Napi::Env env, Napi::Object exports) {
  exports["Device"] = octavo::Device::define(env);
  exports["groupStateBytes"] = static_cast<double>(octavo::SharedGroup::kStateBytes);
  exports["probeCuda"] = Napi::Function::New<probeCuda>(env, "probeCuda");
  exports["createNcclId"] = Napi::Function::New<createNcclId>(env, "createNcclId");
  exports["createSocketPair"] = Napi::Function::New<createSocketPair>(env, "createSocketPair");
  exports["exitProcess"] = Napi::Function::New<exitProcess>(env, "exitProcess");
  return exports;
}

}  // namespace

NODE_API_MODULE(octavo, initialize)
