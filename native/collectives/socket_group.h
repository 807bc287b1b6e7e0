// CPU ranks with a socket between each two that talk: the stages of a pipeline, and ranks on different nodes.
#pragma once

#include <span>

#include "collectives/cpu_group.h"

namespace octavo {

class SocketGroup final : public CpuGroup {
 public:
  SocketGroup(const DeviceOptions& options, const Group& group);

  size_t capacity() const override { return kCapacity; }
  const void* exchange(const void* data, size_t bytes) override;
  void send(int peer, const void* data, size_t bytes);
  void receive(int peer, void* data, size_t bytes);

 private:
  static constexpr size_t kCapacity = 1 << 20;

  struct Transfer {
    int peer;
    bool sends;
    char* data;
    size_t bytes;
  };
  void complete(std::span<Transfer> transfers);

  std::vector<char> offers_;
};

}  // namespace octavo
