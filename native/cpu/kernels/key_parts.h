// Softmax attention over keys that come in parts, at fixed positions. Each part is weighed on its own, and a query's
// parts are merged in order. So threads can share one long context, and give the bits that a single thread would.
#pragma once

#include <vector>

#include "cpu/kernels/layout.h"
#include "cpu/kernels/rows.h"
#include "cpu/workspace.h"

namespace octavo::cpu::OCTAVO_ISA {

constexpr int kPartKeys = 1024;

// Queries that share their keys. They are numbered token by token through a sequence's rows, then by head.
struct QueryBatch {
  int sequence, kvHead, first, count;
  int firstKey, endKey;  // The positions that any of them sees.

  int parts() const { return ceilDivide(endKey, kPartKeys) - firstKey / kPartKeys; }
  int startOfPart(int part) const { return (firstKey / kPartKeys + part) * kPartKeys; }
};

// What some keys give each query of a batch: the weighted sums of their values, their largest score, and their total
// weight, where that score weighs 1.
struct Partials {
  float* data;
  int width;  // Whole strips.

  int stride() const { return width + kLanes; }
  float* sums(size_t query) const { return data + query * stride(); }
  float& largest(int query) const { return sums(query)[width]; }
  float& total(int query) const { return sums(query)[width + 1]; }

  void clear(int queries) const {
    std::fill_n(data, queries * stride(), 0.f);
    for (int query = 0; query < queries; ++query) largest(query) = std::numeric_limits<float>::lowest();
  }

  void add(const Partials& part, int queries) const {
    for (int query = 0; query < queries; ++query) {
      const float most = std::max(largest(query), part.largest(query));
      const Floats own = exponential(splat(largest(query) - most));
      const Floats other = exponential(splat(part.largest(query) - most));
      for (int i = 0; i < width; i += kLanes) {
        store(sums(query) + i, multiplyAdd(load(part.sums(query) + i), other, load(sums(query) + i) * own));
      }
      total(query) = total(query) * own[0] + part.total(query) * other[0];
      largest(query) = most;
    }
  }
};

class KeyParts {
 public:
  KeyParts(Workspace& workspace, int valueSize, int batchQueries)
      : workspace_(workspace), width_(roundUp(valueSize, kStripRows)), batchQueries_(batchQueries) {
    const size_t rows = kSharedRows + 2 * batchQueries * workspace.pool.size();
    workspace.outer.reserve(rows * Partials{nullptr, width_}.stride() * sizeof(float));
  }

  // attend(batch, start, partials, thread) adds the part from position `start` on to partials that are clear.
  // finish(batch, query, means) takes a query's weighted mean of all its values.
  template <typename Attend, typename Finish>
  void run(const std::vector<QueryBatch>& batches, Attend attend, Finish finish) const {
    const auto attendTo = [&](const QueryBatch& batch, int part, int row, int thread) {
      rowsFrom(row).clear(batch.count);
      attend(batch, batch.startOfPart(part), rowsFrom(row), thread);
    };
    std::vector<int> firstRows;
    const std::vector<Task> shared = shareOut(batches, firstRows);
    workspace_.pool.forEach(shared.size(), [&](int index, int thread) {
      attendTo(*shared[index].batch, shared[index].part, shared[index].row, thread);
    });
    workspace_.pool.forEach(batches.size(), [&](int index, int thread) {
      const QueryBatch& batch = batches[index];
      const int ownRow = kSharedRows + 2 * batchQueries_ * thread, spareRow = ownRow + batchQueries_;
      const Partials whole = rowsFrom(ownRow);
      whole.clear(batch.count);
      for (int part = 0; part < batch.parts(); ++part) {
        if (firstRows[index] < 0) attendTo(batch, part, spareRow, thread);
        whole.add(rowsFrom(firstRows[index] < 0 ? spareRow : firstRows[index] + part * batch.count), batch.count);
      }
      for (int query = 0; query < batch.count; ++query) {
        divideRow(whole.sums(query), width_, whole.total(query));
        finish(batch, query, whole.sums(query));
      }
    });
  }

 private:
  static constexpr int kSharedRows = 8192;

  struct Task {
    const QueryBatch* batch;
    int part, row;
  };

  Partials rowsFrom(int row) const { return {Partials{workspace_.outer.as<float>(), width_}.sums(row), width_}; }

  // The parts of each batch that is too much of the step for one thread, while there is room for what they give.
  // `firstRows` gets that place for each batch, or -1.
  std::vector<Task> shareOut(const std::vector<QueryBatch>& batches, std::vector<int>& firstRows) const {
    int64_t allParts = 0;
    for (const QueryBatch& batch : batches) allParts += batch.parts();
    const int64_t mostParts = std::max<int64_t>(1, allParts / (4 * workspace_.pool.size()));
    std::vector<Task> tasks;
    int row = 0;
    for (const QueryBatch& batch : batches) {
      const bool shares = batch.parts() > mostParts && row + batch.parts() * batch.count <= kSharedRows;
      firstRows.push_back(shares ? row : -1);
      for (int part = 0; shares && part < batch.parts(); ++part, row += batch.count)
        tasks.push_back({&batch, part, row});
    }
    return tasks;
  }

  Workspace& workspace_;
  int width_, batchQueries_;
};

}  // namespace octavo::cpu::OCTAVO_ISA
