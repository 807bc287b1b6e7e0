// Mirrors src/program/ops/collectives.ts.
#pragma once

#include "core/tensor.h"

namespace octavo {

enum GroupName { kTensorGroup, kPipelineGroup };
constexpr const char* kGroupNames[] = {"tensor", "pipeline"};

struct AllReduceOp {
  static constexpr const char* kName = "allReduce";
  GroupName group;
  Tensor tensor;
};

struct AllGatherOp {
  static constexpr const char* kName = "allGather";
  GroupName group;
  Tensor input;
  Tensor output;
};

struct PeerOp {
  GroupName group;
  int peer;
  Tensor tensor;

  size_t bytes(int rows) const { return static_cast<size_t>(rows) * tensor.columns * bytesOf(tensor.dtype); }
};

struct SendOp : PeerOp {
  static constexpr const char* kName = "send";
};

struct ReceiveOp : PeerOp {
  static constexpr const char* kName = "receive";
};

}  // namespace octavo
