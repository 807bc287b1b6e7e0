#include "core/ops/collectives.h"

#include "addon/checks.h"
#include "addon/views.h"

namespace octavo {

using enum DType;

namespace {

GroupName readGroup(const Fields& op) { return static_cast<GroupName>(op.choice("group", kGroupNames)); }

PeerOp readPeerOp(const Fields& op, Views& views) {
  return {readGroup(op), op.count("peer"), views.tensor(op, "tensor")};
}

const Group& findGroup(GroupName name, const Target& target) {
  require(target.groups[name].size > 1, "the device has no ", kGroupNames[name], " group");
  return target.groups[name];
}

}  // namespace

AllReduceOp read(Tag<AllReduceOp>, const Fields& op, Views& views) {
  return {readGroup(op), views.tensor(op, "tensor")};
}

void check(const AllReduceOp& op, const Target& target) {
  findGroup(op.group, target);
  checkActivations(op.tensor, "tensor", {bf16, f32});
  checkGapless(op.tensor, "tensor");
}

AllGatherOp read(Tag<AllGatherOp>, const Fields& op, Views& views) {
  return {readGroup(op), views.tensor(op, "input"), views.tensor(op, "output")};
}

void check(const AllGatherOp& op, const Target& target) {
  const int ranks = findGroup(op.group, target).size;
  checkActivations(op.input, "input", {f32});
  checkGapless(op.input, "input");
  checkActivations(op.output, "output", {f32});
  checkShape(op.output, "output", op.input.rows, int64_t{op.input.columns} * ranks);
  checkApart(op.output, op.input, "input");
}

SendOp read(Tag<SendOp>, const Fields& op, Views& views) { return {readPeerOp(op, views)}; }

ReceiveOp read(Tag<ReceiveOp>, const Fields& op, Views& views) { return {readPeerOp(op, views)}; }

void check(const PeerOp& op, const Target& target) {
  const Group& group = findGroup(op.group, target);
  require(op.peer < group.size && op.peer != group.rank, "the group has no other rank ", op.peer);
  require(!group.state, "a group that meets in shared memory cannot send or receive");
  checkActivations(op.tensor, "tensor", {bf16, f32});
  checkGapless(op.tensor, "tensor");
}

}  // namespace octavo
