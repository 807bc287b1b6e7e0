#include "collectives/nccl_group.h"

#include <stdexcept>

#ifdef OCTAVO_NCCL

#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

namespace octavo {
namespace {

// Never closed: NCCL's own threads may outlive a communicator.
class Library {
  void* handle_;

  void* find(const char* name) const {
    if (void* symbol = dlsym(handle_, name)) return symbol;
    throw std::runtime_error(std::string("this NCCL lacks ") + name + ": version 2.18 or later is needed");
  }

  static void* open(const std::string& path) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
    throw std::runtime_error(std::string("several CUDA ranks need NCCL, which could not be opened (") + dlerror() +
                             "). Install it, or set OCTAVO_NCCL_LIBRARY to its path");
  }

 public:
  explicit Library(const std::string& path) : handle_(open(path)) {}

#define OCTAVO_NCCL_CALL(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
  OCTAVO_NCCL_CALL(ncclGetUniqueId);
  OCTAVO_NCCL_CALL(ncclCommInitRankConfig);
  OCTAVO_NCCL_CALL(ncclCommGetAsyncError);
  OCTAVO_NCCL_CALL(ncclCommAbort);
  OCTAVO_NCCL_CALL(ncclAllReduce);
  OCTAVO_NCCL_CALL(ncclAllGather);
  OCTAVO_NCCL_CALL(ncclSend);
  OCTAVO_NCCL_CALL(ncclRecv);
  OCTAVO_NCCL_CALL(ncclGetErrorString);
  OCTAVO_NCCL_CALL(ncclGetLastError);
#undef OCTAVO_NCCL_CALL

  void check(ncclResult_t status, const char* doing) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    throw std::runtime_error(std::string("NCCL failed while ") + doing + ": " + ncclGetErrorString(status) + ". " +
                             ncclGetLastError(nullptr));
  }

  ncclUniqueId createId() const {
    ncclUniqueId id;
    check(ncclGetUniqueId(&id), "creating a group");
    return id;
  }
};

// A rank's communicators, which end together: an abort waits for the card, where another one's kernel may be waiting
// for a lost rank. It also ends the communicator's own waiting kernels.
struct Handles {
  PerGroup<ncclComm_t> all{};

  void abort(const Library& library) {
    int card = 0;
    cudaGetDevice(&card);
    const auto abortOne = [&](ncclComm_t handle) {
      cudaSetDevice(card);
      library.ncclCommAbort(handle);
    };
    std::vector<std::jthread> aborts;
    for (ncclComm_t& handle : all) {
      if (handle) aborts.emplace_back(abortOne, std::exchange(handle, nullptr));
    }
  }
};

// Non-blocking, so that no call can outlast an abort.
class Communicator final : public NcclGroup {
 public:
  Communicator(const Library& library, const DeviceOptions& options, std::shared_ptr<Handles> handles, size_t index)
      : library_(library), options_(options), handles_(std::move(handles)), communicator_(handles_->all[index]) {}
  ~Communicator() override { handles_->abort(library_); }

  void join(ncclUniqueId id, int size, int rank) {
    size_ = size;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    complete(library_.ncclCommInitRankConfig(&communicator_, size, id, rank, &config), "joining the group");
  }

  int size() const override { return size_; }

  void allReduce(void* values, size_t count, DType dtype, cudaStream_t stream) override {
    const ncclDataType_t type = dtype == DType::f32 ? ncclFloat32 : ncclBfloat16;
    complete(library_.ncclAllReduce(values, values, count, type, ncclSum, live(), stream), "all-reducing");
  }

  void allGather(const void* input, void* output, size_t count, cudaStream_t stream) override {
    complete(library_.ncclAllGather(input, output, count, ncclFloat32, live(), stream), "all-gathering");
  }

  void send(const void* data, size_t bytes, int peer, cudaStream_t stream) override {
    complete(library_.ncclSend(data, bytes, ncclUint8, peer, live(), stream), "sending");
  }

  void receive(void* data, size_t bytes, int peer, cudaStream_t stream) override {
    complete(library_.ncclRecv(data, bytes, ncclUint8, peer, live(), stream), "receiving");
  }

  void checkHealth() override { poll("running a step"); }

 private:
  ncclComm_t live() const {
    if (!communicator_) throw std::runtime_error("the group was aborted");
    return communicator_;
  }

  ncclResult_t poll(const char* doing) {
    if (options_.aborted()) handles_->abort(library_);
    ncclResult_t state;
    library_.check(library_.ncclCommGetAsyncError(live(), &state), doing);
    library_.check(state, doing);
    return state;
  }

  void complete(ncclResult_t status, const char* doing) {
    library_.check(status, doing);
    while (status == ncclInProgress) {
      std::this_thread::yield();
      status = poll(doing);
    }
  }

  const Library library_;
  const DeviceOptions options_;
  const std::shared_ptr<Handles> handles_;
  ncclComm_t& communicator_;
  int size_ = 0;
};

// A copy of the library reads NCCL_HOSTID once, for its first communicator. The environment is the process's,
// so ranks take turns.
void claimHost(const Library& library, const DeviceOptions& options) {
  static std::mutex environment;
  const std::lock_guard lock(environment);
  setenv("NCCL_HOSTID", options.ncclHostId.c_str(), 1);
  Communicator(library, options, std::make_shared<Handles>(), 0).join(library.createId(), 1, 0);
}

}  // namespace

std::vector<uint8_t> createNcclId(const std::string& library) {
  const ncclUniqueId id = Library(library).createId();
  return {std::begin(id.internal), std::end(id.internal)};
}

PerGroup<std::unique_ptr<NcclGroup>> joinNccl(const DeviceOptions& options) {
  PerGroup<std::unique_ptr<NcclGroup>> joined;
  if (std::ranges::all_of(options.groups, [](const Group& group) { return group.size == 1; })) return joined;
  const Library library(options.ncclLibrary);
  if (!options.ncclHostId.empty()) claimHost(library, options);
  const auto handles = std::make_shared<Handles>();
  for (size_t index = 0; index < joined.size(); ++index) {
    const Group& group = options.groups[index];
    if (group.size == 1) continue;
    ncclUniqueId id;
    if (group.ncclId.size() != sizeof(id)) throw std::invalid_argument("a CUDA group needs an id from createNcclId");
    std::memcpy(&id, group.ncclId.data(), sizeof(id));
    auto communicator = std::make_unique<Communicator>(library, options, handles, index);
    communicator->join(id, group.size, group.rank);
    joined[index] = std::move(communicator);
  }
  return joined;
}

}  // namespace octavo

#else

namespace octavo {

constexpr char kNoNccl[] =
    "several CUDA ranks need NCCL, and nccl.h was not found at build time. Install it and rebuild";

std::vector<uint8_t> createNcclId(const std::string&) { throw std::runtime_error(kNoNccl); }

PerGroup<std::unique_ptr<NcclGroup>> joinNccl(const DeviceOptions& options) {
  for (const Group& group : options.groups) {
    if (group.size > 1) throw std::runtime_error(kNoNccl);
  }
  return {};
}

}  // namespace octavo

#endif
