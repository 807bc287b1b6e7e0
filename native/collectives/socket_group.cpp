#include "collectives/socket_group.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace octavo {

constexpr int kAbortCheckMs = 20;

SocketGroup::SocketGroup(const DeviceOptions& options, const Group& group)
    : CpuGroup(options, group), offers_(size() * kCapacity) {}

const void* SocketGroup::exchange(const void* data, size_t bytes) {
  char* own = &offers_[group_.rank * kCapacity];
  std::memcpy(own, data, bytes);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == group_.rank) continue;
    transfers.push_back({peer, true, own, bytes});
    transfers.push_back({peer, false, &offers_[peer * kCapacity], bytes});
  }
  complete(transfers);
  return offers_.data();
}

void SocketGroup::send(int peer, const void* data, size_t bytes) {
  Transfer transfer{peer, true, static_cast<char*>(const_cast<void*>(data)), bytes};
  complete({&transfer, 1});
}

void SocketGroup::receive(int peer, void* data, size_t bytes) {
  Transfer transfer{peer, false, static_cast<char*>(data), bytes};
  complete({&transfer, 1});
}

// All advance together: two ranks that each sent before they received would fill their sockets and wait for ever.
void SocketGroup::complete(std::span<Transfer> transfers) {
  std::vector<pollfd> unfinished;
  for (;;) {
    unfinished.clear();
    for (auto& [peer, sends, data, bytes] : transfers) {
      if (bytes == 0) continue;
      const int socket = group_.sockets[peer];
      const ssize_t moved =
          sends ? ::send(socket, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(socket, data, bytes, MSG_DONTWAIT);
      if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) {
        throw std::runtime_error(std::string("its connection to another rank ") +
                                 (moved == 0 ? "closed" : std::string("failed: ") + std::strerror(errno)));
      }
      if (moved > 0) data += moved, bytes -= moved;
      if (bytes > 0) unfinished.push_back({socket, static_cast<short>(sends ? POLLOUT : POLLIN), 0});
    }
    if (unfinished.empty()) return;
    giveUpIfAborted();
    poll(unfinished.data(), unfinished.size(), kAbortCheckMs);
  }
}

}  // namespace octavo
