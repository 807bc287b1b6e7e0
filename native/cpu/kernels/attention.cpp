// Two passes: each row prepares its queries and appends its keys and values, then batches of queries attend.
#include "core/ops/attention.h"
#include "cpu/kernels/attend.h"
#include "cpu/kernels/kernels.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

// The rotation of one position, which all its heads share.
class Rotation {
 public:
  // `scratch` has room for two padded heads.
  Rotation(const AttentionOp& op, int position, float* scratch)
      : pairs_(op.rope.pairs()), cosines_(scratch), sines_(scratch + paddedToLanes(pairs_)) {
    for (int i = 0; i < pairs_; i += kLanes) {
      const auto [sine, cosine] =
          sineCosine(loadSome(op.rope.frequencies.row<float>(0) + i, pairs_ - i) * static_cast<float>(position));
      store(sines_ + i, sine * op.rope.gain);
      store(cosines_ + i, cosine * op.rope.gain);
    }
  }

  void apply(float* head) const {
    for (int i = 0; i < pairs_; i += kLanes) {
      const int count = pairs_ - i;
      const Floats first = loadSome(head + i, count), second = loadSome(head + pairs_ + i, count);
      storeSome(head + i, first * load(cosines_ + i) - second * load(sines_ + i), count);
      storeSome(head + pairs_ + i, second * load(cosines_ + i) + first * load(sines_ + i), count);
    }
  }

 private:
  int pairs_;
  float* cosines_;
  float* sines_;
};

template <typename Math, typename Stored>
class Attention {
 public:
  Attention(const AttentionOp& op, Workspace& workspace)
      : op_(op),
        workspace_(workspace),
        width_(paddedToLanes(op.headSize)),
        parts_(workspace, op.headSize, kBatchQueries) {
    workspace.local.reserve(Attender<Math, Stored>::scratchBytes(op));
    workspace.shared.reserve(sizeof(Input) * op.qkv.rows * op.heads * width_);
  }

  void operator()(const Step& step) const {
    forEachRow(workspace_, step.tokens,
               [&](int row, int thread) { prepareRow(step, row, workspace_.local.as<float>(thread)); });
    const auto attend = [&](const QueryBatch& batch, int start, Partials partials, int thread) {
      const Input* queries = queriesOf(step, batch.kvHead, step.sequence(batch.sequence).firstRow);
      Attender<Math, Stored>(op_, step, batch, queries + static_cast<size_t>(batch.first) * width_, partials,
                             workspace_.local.as<char>(thread))
          .run(start);
    };
    parts_.run(listBatches(step), attend,
               [&](const QueryBatch& batch, int query, float* means) { finish(step, batch, query, means); });
  }

 private:
  using Input = typename Math::Input;

  int headsOf(int kvHead) const { return op_.firstHeadOf(kvHead + 1) - op_.firstHeadOf(kvHead); }

  // Prepared queries are ordered by KV head, then row, then head.
  Input* queriesOf(const Step& step, int kvHead, size_t row) const {
    const size_t earlier = static_cast<size_t>(op_.firstHeadOf(kvHead)) * step.tokens;
    return workspace_.shared.as<Input>() + (earlier + row * headsOf(kvHead)) * width_;
  }

  void prepareRow(const Step& step, int row, float* scratch) const {
    const Sequence& sequence = step.sequenceOfRow(row);
    const int position = sequence.positionOf(row);
    float* values = scratch;
    auto* stored = reinterpret_cast<Stored*>(scratch + width_);
    const Rotation rotation(op_, position, scratch + 2 * width_);
    const auto read = [&](int head) {
      widenRow(op_.qkv.dtype, addressOf(op_.qkv, row, head * op_.headSize), values, op_.headSize);
    };
    for (int kvHead = 0; kvHead < op_.kvHeads; ++kvHead) {
      for (int member = 0; member < headsOf(kvHead); ++member) {
        read(op_.firstHeadOf(kvHead) + member);
        normalizeRow(values, op_.headSize, op_.queryNorm);
        rotation.apply(values);
        narrowRow(kDTypeOf<Input>, values, queriesOf(step, kvHead, row) + member * width_, width_);
      }
      const KvHead<Stored> cache(op_, step.at(sequence.blocks), kvHead);
      const auto append = [&](Half half, float scale) {
        if (scale != 1) divideRow(values, op_.headSize, scale);
        narrowRow(kDTypeOf<Stored>, values, stored, width_);
        cache.write(half, position, stored);
      };
      read(op_.heads + kvHead);
      normalizeRow(values, op_.headSize, op_.keyNorm);
      rotation.apply(values);
      append(Half::keys, op_.keyScale);
      read(op_.heads + op_.kvHeads + kvHead);
      append(Half::values, op_.valueScale);
    }
  }

  // With few rows, KV heads and parts, batches shrink until every thread has a task.
  std::vector<QueryBatch> listBatches(const Step& step) const {
    const int position = step.sequence(0).position;
    const int64_t parts = std::max(1, (position - op_.firstKeySeenFrom(position)) / kPartKeys);
    const int size =
        std::min<int64_t>(ceilDivide<int64_t>(parts * step.tokens * op_.heads, workspace_.pool.size()), kBatchQueries);
    std::vector<QueryBatch> batches;
    for (int kvHead = 0; kvHead < op_.kvHeads; ++kvHead) {
      for (int index = 0; index < step.sequences; ++index) {
        const Sequence& sequence = step.sequence(index);
        const int heads = headsOf(kvHead), queries = sequence.rowCount * heads;
        for (int first = 0; first < queries; first += size) {
          const int count = std::min(size, queries - first);
          batches.push_back({index, kvHead, first, count, op_.firstKeySeenFrom(sequence.position + first / heads),
                             sequence.position + (first + count - 1) / heads + 1});
        }
      }
    }
    return batches;
  }

  void finish(const Step& step, const QueryBatch& batch, int query, float* means) const {
    const int index = batch.first + query, heads = headsOf(batch.kvHead);
    const int row = step.sequence(batch.sequence).firstRow + index / heads;
    const int column = (op_.firstHeadOf(batch.kvHead) + index % heads) * op_.headSize;
    for (int i = 0; op_.gated && i < op_.headSize; i += kLanes) {
      float gates[kLanes];
      widenRow(op_.qkv.dtype, addressOf(op_.qkv, row, op_.firstGateColumn() + column + i), gates,
               std::min(kLanes, op_.headSize - i));
      store(means + i, load(means + i) / (1.f + exponential(-load(gates))));
    }
    narrowRow(op_.output.dtype, means, addressOf(op_.output, row, column), op_.headSize);
  }

  AttentionOp op_;
  Workspace& workspace_;
  int width_;
  KeyParts parts_;
};

}  // namespace

Kernel compile(const AttentionOp& op, Workspace& workspace) {
  return withMath(
      workspace.amx ? DType::f32 : op.qkv.dtype, op.cache.dtype,
      [&]<typename Math, typename Stored>(Math, Stored) { return Kernel(Attention<Math, Stored>(op, workspace)); });
}

}  // namespace octavo::cpu::OCTAVO_ISA
