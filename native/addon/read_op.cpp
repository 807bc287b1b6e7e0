#include "addon/read_op.h"

namespace octavo {

// Each family defines these in addon/ops.
PackOp read(Tag<PackOp>, const Fields& op, Views& views);
void check(const PackOp& op, const Target& target);
LinearOp read(Tag<LinearOp>, const Fields& op, Views& views);
void check(const LinearOp& op, const Target& target);
AddBiasOp read(Tag<AddBiasOp>, const Fields& op, Views& views);
void check(const AddBiasOp& op, const Target& target);

ExpertsOp read(Tag<ExpertsOp>, const Fields& op, Views& views);
void check(const ExpertsOp& op, const Target& target);
QuantizeVectorsOp read(Tag<QuantizeVectorsOp>, const Fields& op, Views& views);
DequantizeVectorsOp read(Tag<DequantizeVectorsOp>, const Fields& op, Views& views);
void check(const VectorFp8Operands& op, const Target& target);

EmbedOp read(Tag<EmbedOp>, const Fields& op, Views& views);
void check(const EmbedOp& op, const Target& target);
SelectOutputsOp read(Tag<SelectOutputsOp>, const Fields& op, Views& views);
void check(const SelectOutputsOp& op, const Target& target);

AttentionOp read(Tag<AttentionOp>, const Fields& op, Views& views);
void check(const AttentionOp& op, const Target& target);
LatentAttentionOp read(Tag<LatentAttentionOp>, const Fields& op, Views& views);
void check(const LatentAttentionOp& op, const Target& target);

DeltaOp read(Tag<DeltaOp>, const Fields& op, Views& views);
void check(const DeltaOp& op, const Target& target);

AllReduceOp read(Tag<AllReduceOp>, const Fields& op, Views& views);
void check(const AllReduceOp& op, const Target& target);
AllGatherOp read(Tag<AllGatherOp>, const Fields& op, Views& views);
void check(const AllGatherOp& op, const Target& target);
SendOp read(Tag<SendOp>, const Fields& op, Views& views);
ReceiveOp read(Tag<ReceiveOp>, const Fields& op, Views& views);
void check(const PeerOp& op, const Target& target);
RecordTokensOp read(Tag<RecordTokensOp>, const Fields& op, Views& views);
void check(const RecordTokensOp& op, const Target& target);

SampleOp read(Tag<SampleOp>, const Fields& op, Views& views);
void check(const SampleOp& op, const Target& target);

LookUpDraftsOp read(Tag<LookUpDraftsOp>, const Fields& op, Views& views);
void check(const LookUpDraftsOp& op, const Target& target);
CopyRowsOp read(Tag<CopyRowsOp>, const Fields& op, Views& views);
void check(const CopyRowsOp& op, const Target& target);
SpreadLogitsOp read(Tag<SpreadLogitsOp>, const Fields& op, Views& views);
void check(const SpreadLogitsOp& op, const Target& target);

namespace {

template <typename>
struct Kinds;

template <typename... Ops>
struct Kinds<std::variant<Ops...>> {
  static constexpr const char* kNames[] = {Ops::kName...};

  static Op readNamed(std::string_view kind, const Fields& fields, Views& views) {
    Op op;
    ((kind == Ops::kName && (op = read(Tag<Ops>{}, fields, views), true)) || ...);
    return op;
  }
};

}  // namespace

std::string_view kindOf(const Fields& op) { return Kinds<Op>::kNames[op.choice("op", Kinds<Op>::kNames)]; }

Op readOp(std::string_view kind, const Fields& fields, Views& views, const Target& target) {
  const Op op = Kinds<Op>::readNamed(kind, fields, views);
  std::visit([&](const auto& specific) { check(specific, target); }, op);
  return op;
}

}  // namespace octavo
