#include "core/ops/collectives.h"
#include "collectives/socket_group.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// Offers `values` a piece at a time, and calls take(offers, first, count) once every rank has offered that piece.
template <typename T, typename Take>
void exchangeInPieces(CpuGroup& group, const T* values, size_t total, Take take) {
  const size_t most = group.capacity() / sizeof(T);
  for (size_t first = 0; first < total; first += most) {
    const int count = static_cast<int>(std::min(most, total - first));
    take(static_cast<const T*>(group.exchange(values + first, count * sizeof(T))), first, count);
  }
}

// Every rank adds the same numbers in the same order, in FP32.
template <typename T>
void allReduce(CpuGroup& group, T* values, size_t total) {
  exchangeInPieces(group, values, total, [&](const T* offers, size_t first, int count) {
    const size_t spacing = group.capacity() / sizeof(T);
    const int ranks = group.size();
    for (int i = 0; i < count; i += kLanes) {
      Floats sums = loadSome(offers + i, count - i);
      for (int rank = 1; rank < ranks; ++rank) sums += loadSome(offers + rank * spacing + i, count - i);
      storeSome(values + first + i, sums, count - i);
    }
  });
}

}  // namespace

Kernel compile(const AllReduceOp& op, Workspace& workspace) {
  return [tensor = op.tensor, &group = *workspace.groups[op.group]](const Step& step) {
    const size_t total = static_cast<size_t>(step.tokens) * tensor.columns;
    if (tensor.dtype == DType::bf16) return allReduce(group, tensor.row<Bf16>(0), total);
    allReduce(group, tensor.row<float>(0), total);
  };
}

Kernel compile(const AllGatherOp& op, Workspace& workspace) {
  return [op, &group = *workspace.groups[op.group]](const Step& step) {
    const int width = op.input.columns;
    for (int row = 0; row < step.outputs; ++row) {
      exchangeInPieces(group, op.input.row<float>(row), width, [&](const float* offers, size_t first, int count) {
        for (int rank = 0; rank < group.size(); ++rank) {
          const float* offer = offers + rank * group.capacity() / sizeof(float);
          std::memcpy(op.output.row<float>(row) + rank * width + first, offer, count * sizeof(float));
        }
      });
    }
  };
}

Kernel compile(const SendOp& op, Workspace& workspace) {
  return [op, &group = dynamic_cast<SocketGroup&>(*workspace.groups[op.group])](const Step& step) {
    group.send(op.peer, op.tensor.data, op.bytes(step.tokens));
  };
}

Kernel compile(const ReceiveOp& op, Workspace& workspace) {
  return [op, &group = dynamic_cast<SocketGroup&>(*workspace.groups[op.group])](const Step& step) {
    group.receive(op.peer, op.tensor.data, op.bytes(step.tokens));
  };
}

}  // namespace octavo::cpu::OCTAVO_ISA
