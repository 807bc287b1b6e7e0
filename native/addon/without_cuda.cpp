// The CUDA entry points of a build that has no CUDA back end.
#include <stdexcept>

#include "core/backend.h"

namespace octavo {

[[noreturn]] static void refuse() { throw std::runtime_error("built without CUDA: " OCTAVO_REASON); }

std::vector<CudaCard> listCudaCards() { refuse(); }
std::unique_ptr<Backend> openCuda(const DeviceOptions&) { refuse(); }
std::vector<uint8_t> createNcclId(const std::string&) { refuse(); }

}  // namespace octavo
