#include <stdexcept>

#include "collectives/shared_group.h"
#include "collectives/socket_group.h"

namespace octavo {

void CpuGroup::giveUpIfAborted() const {
  if (options_.aborted()) throw std::runtime_error("aborted while waiting for the other ranks");
}

PerGroup<std::unique_ptr<CpuGroup>> joinCpuGroups(const DeviceOptions& options) {
  PerGroup<std::unique_ptr<CpuGroup>> joined;
  for (size_t index = 0; index < joined.size(); ++index) {
    const Group& group = options.groups[index];
    if (group.state) joined[index] = std::make_unique<SharedGroup>(options, group);
    if (!group.sockets.empty()) joined[index] = std::make_unique<SocketGroup>(options, group);
  }
  return joined;
}

}  // namespace octavo
