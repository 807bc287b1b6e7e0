// Always the absorbed form, in four passes: rows are rotated and cached, each head's queries are taken through its key
// expansion, they attend to the latents, and the means go through the head's value expansion.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/latent_attend.h"
#include "cpu/kernels/product.h"

namespace octavo::cpu::OCTAVO_ISA {
namespace {

constexpr int kBlockRows = 4 * kTileRows;

template <typename Weight>
class LatentAttention {
 public:
  LatentAttention(const LatentAttentionOp& op, Workspace& workspace)
      : op_(op), workspace_(workspace), width_(op.compressed.columns), parts_(workspace, op.latentSize(), kLanes) {
    const size_t floats = std::max({width_ + 2 * op.ropeSize, op.keySize, kBlockRows * kStripRows});
    workspace.local.reserve(std::max(LatentAttender::scratchBytes(op), sizeof(float) * floats));
    workspace.shared.reserve(sizeof(float) * op.queries.rows * op.heads * width_);
  }

  void operator()(const Step& step) const {
    forEachRow(workspace_, step.tokens,
               [&](int row, int thread) { prepareRow(step, row, workspace_.local.as<float>(thread)); });
    forEachHead(step, &LatentAttention::absorb);
    const auto rowsOf = [&](const QueryBatch& batch) {
      return absorbed(step.sequence(batch.sequence).firstRow, batch.first);
    };
    const auto attend = [&](const QueryBatch& batch, int start, Partials partials, int thread) {
      LatentAttender(op_, step, step.sequence(batch.sequence), workspace_.local.as<char>(thread))
          .run(rowsOf(batch), batch, start, partials);
    };
    // Queries give way to their means.
    parts_.run(listBatches(step), attend, [&](const QueryBatch& batch, int query, const float* means) {
      std::copy_n(means, op_.latentSize(), rowsOf(batch) + query * width_);
    });
    forEachHead(step, &LatentAttention::project);
  }

 private:
  float* absorbed(size_t row, int head) const {
    return workspace_.shared.as<float>() + (row * op_.heads + head) * width_;
  }
  const char* query(int row, int head, int dimension) const {
    return addressOf(op_.queries, row, head * (op_.keySize + op_.ropeSize) + dimension);
  }
  const Weight* panelOf(int head, int dimension) const {
    const int row = head * (op_.keySize + op_.valueSize) + dimension;
    return stripOf<Weight>(op_.expansion, row / kStripRows) + row % kStripRows / kLanes * kStepElements;
  }

  void forEachHead(const Step& step, auto pass) const {
    const int blocks = ceilDivide(step.tokens, kBlockRows);
    workspace_.pool.forEach(op_.heads * blocks, [&](int task, int thread) {
      const int firstRow = task % blocks * kBlockRows, rows = std::min(kBlockRows, step.tokens - firstRow);
      (this->*pass)(task / blocks, firstRow, rows, workspace_.local.as<float>(thread));
    });
  }

  std::vector<QueryBatch> listBatches(const Step& step) const {
    std::vector<QueryBatch> batches;
    for (int index = 0; index < step.sequences; ++index) {
      const Sequence& sequence = step.sequence(index);
      const int queries = sequence.rowCount * op_.heads;
      for (int first = 0; first < queries; first += kLanes) {
        const int count = std::min(kLanes, queries - first);
        batches.push_back({index, 0, first, count, 0, sequence.position + (first + count - 1) / op_.heads + 1});
      }
    }
    return batches;
  }

  void prepareRow(const Step& step, int row, float* scratch) const {
    const Sequence& sequence = step.sequenceOfRow(row);
    const int position = sequence.positionOf(row), pairs = op_.rope.frequencies ? op_.ropeSize / 2 : 0;
    float *token = scratch, *sines = token + width_, *cosines = sines + op_.ropeSize;
    for (int i = 0; i < pairs; i += kLanes) {
      const auto [sine, cosine] =
          sineCosine(loadSome(op_.rope.frequencies.row<float>(0) + i, pairs - i) * static_cast<float>(position));
      store(sines + i, sine * op_.rope.gain), store(cosines + i, cosine * op_.rope.gain);
    }
    const auto rotate = [&](float* values) {
      for (int i = 0; i < pairs; ++i) {
        const float x = values[2 * i], y = values[2 * i + 1];
        values[2 * i] = x * cosines[i] - y * sines[i], values[2 * i + 1] = y * cosines[i] + x * sines[i];
      }
    };
    widenRow(op_.compressed.dtype, addressOf(op_.compressed, row), token, width_);
    normalizeRow(token, op_.latentSize(), op_.latentNorm);
    rotate(token + op_.latentSize());
    divideRow(token, width_, op_.cacheScale);
    narrowRow(op_.cache.dtype, token, cachedToken(op_, step, sequence, position), width_);
    for (int head = 0; head < op_.heads; ++head) {
      float* rotated = absorbed(row, head) + op_.latentSize();
      widenRow(op_.queries.dtype, query(row, head, op_.keySize), rotated, op_.ropeSize);
      rotate(rotated);
    }
  }

  // This multiplies by the transpose of the stored matrix, so the sums run across lanes.
  void absorb(int head, int firstRow, int rows, float* values) const {
    for (int row = firstRow; row < firstRow + rows; ++row) {
      widenRow(op_.queries.dtype, query(row, head, 0), values, op_.keySize);
      for (int column = 0; column < op_.latentSize(); column += kStepDepth) {
        Floats sums[kStepDepth] = {};
        for (int dimension = 0; dimension < op_.keySize; dimension += kLanes) {
          const Weight* weights = panelOf(head, dimension) + column * kStripRows;
#pragma GCC unroll 4
          for (int part = 0; part < kStepDepth; ++part) {
            sums[part] = multiplyAdd(FloatMath::decode(weights, part), load(values + dimension), sums[part]);
          }
        }
        for (int part = 0; part < kStepDepth; ++part) absorbed(row, head)[column + part] = sumOfLanes(sums[part]);
      }
    }
  }

  void project(int head, int firstRow, int rows, float* sums) const {
    Floats scales[kStripPanels];
    std::fill_n(scales, kStripPanels, splat(1));
    for (int first = 0; first < op_.valueSize; first += kStripRows) {
      const void* panels[kStripPanels];
      for (int panel = 0; panel < kStripPanels; ++panel) {
        panels[panel] = panelOf(head, op_.keySize + std::min(first + panel * kLanes, op_.valueSize - kLanes));
      }
      multiply<FloatMath, Weight>({.panels = panels,
                                   .pieceDepth = op_.latentSize(),
                                   .depth = op_.latentSize(),
                                   .stepStride = kStripStepElements,
                                   .input = absorbed(firstRow, head),
                                   .inputStride = static_cast<size_t>(op_.heads) * width_,
                                   .rows = rows,
                                   .scales = scales,
                                   .sums = sums,
                                   .sumStride = kStripRows});
      for (int row = 0; row < rows; ++row) {
        narrowRow(op_.output.dtype, sums + row * kStripRows,
                  addressOf(op_.output, firstRow + row, head * op_.valueSize + first),
                  std::min(kStripRows, op_.valueSize - first));
      }
    }
  }

  LatentAttentionOp op_;
  Workspace& workspace_;
  int width_;
  KeyParts parts_;
};

}  // namespace

Kernel compile(const LatentAttentionOp& op, Workspace& workspace) {
  if (op.expansion.dtype == DType::bf16) return LatentAttention<Bf16>(op, workspace);
  return LatentAttention<float>(op, workspace);
}

}  // namespace octavo::cpu::OCTAVO_ISA
