// Each expert in turn runs as two linears over the rows that picked it. So a row's terms are added in the experts'
// order, whatever its batch.
#include <array>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/layout.h"
#include "cpu/kernels/routing.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_ISA {

Kernel compile(const LinearOp& op, Workspace& workspace);

namespace {

static_assert(kExpertRowMultiple % kStripRows == 0);

// A linear by one member's rows of a stack.
LinearOp memberLinear(const ExpertStack& stack, int member, int rows, const Tensor& input, const Tensor& output) {
  LinearOp linear{.input = input,
                  .weight = stack.weight,
                  .scales = stack.scales.fromRow(member * rows),
                  .gain = 1,
                  .output = output};
  Matrix& weight = linear.weight;
  weight.data = static_cast<char*>(weight.data) + matrixBytes(weight.dtype, member * rows, weight.columns);
  weight.rows = rows;
  return linear;
}

// The op's part of the workspace.
struct Buffers {
  Buffers(const ExpertsOp& op, void* memory) {
    const auto take = [&](DType dtype, int columns) {
      const int stride = roundUp<int>(columns, kCacheLine / bytesOf(dtype));
      void* data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += static_cast<size_t>(op.input.rows) * stride * bytesOf(dtype);
      return Tensor{data, dtype, op.input.rows, columns, stride};
    };
    gathered = take(op.input.dtype, op.input.columns);
    inner = take(op.input.dtype, op.gateUpRows() / 2);
    products = take(DType::f32, op.downRows());
    sums = take(DType::f32, op.input.columns);
    picks = static_cast<Pick*>(take(DType::i32, op.picks() * sizeof(Pick) / sizeof(int32_t)).data);
  }

  size_t bytes = 0;
  // The first three have a row for each pick of one expert.
  Tensor gathered, inner, products, sums;
  Pick* picks;
};

class Experts {
 public:
  Experts(const ExpertsOp& op, Workspace& workspace) : op_(op), workspace_(workspace) {
    workspace.outer.reserve(Buffers(op, nullptr).bytes);
    // Compiling reserves the linears' own scratch memory.
    for (const LinearOp& linear : linearsOf(0, Buffers(op, workspace.outer.as<void>()))) {
      compile(linear, workspace);
    }
  }

  void operator()(const Step& step) const {
    const Buffers buffers(op_, workspace_.outer.as<void>());
    const int columns = op_.input.columns;
    forEachRow(workspace_, step.tokens, [&](int row, int) {
      route(op_, row, buffers.picks + row * op_.picks());
      float* sums = buffers.sums.row<float>(row);
      if (op_.residual) return widenRow(op_.residual.dtype, addressOf(op_.residual, row), sums, columns);
      std::fill_n(sums, paddedToLanes(columns), 0.f);
    });
    Pick* const end = buffers.picks + step.tokens * op_.picks();
    std::ranges::sort(buffers.picks, end, {}, &Pick::member);
    for (Pick *first = buffers.picks, *last; first < end; first = last) {
      last = std::ranges::upper_bound(first, end, first->member, {}, &Pick::member);
      if (first->member >= 0) addExpert(buffers, first, last - first);
    }
    forEachRow(workspace_, step.tokens, [&](int row, int) {
      narrowRow(op_.output.dtype, buffers.sums.row<float>(row), addressOf(op_.output, row), columns);
    });
  }

 private:
  std::array<LinearOp, 2> linearsOf(int member, const Buffers& buffers) const {
    LinearOp gateUp = memberLinear(op_.gateUp, member, op_.gateUpRows(), buffers.gathered, buffers.inner);
    gateUp.norm = op_.norm;
    gateUp.activation = Activation::silu;
    gateUp.gated = true;
    LinearOp down = memberLinear(op_.down, member, op_.downRows(), buffers.inner, buffers.products);
    down.input.columns = down.weight.columns;
    return {gateUp, down};
  }

  void addExpert(const Buffers& buffers, const Pick* picks, int count) const {
    const int columns = op_.input.columns;
    forEachRow(workspace_, count, [&](int i, int) {
      std::memcpy(addressOf(buffers.gathered, i), addressOf(op_.input, picks[i].row),
                  columns * bytesOf(op_.input.dtype));
    });
    for (const LinearOp& linear : linearsOf(picks->member, buffers)) compile(linear, workspace_)(Step{.tokens = count});
    forEachRow(workspace_, count, [&](int i, int) {
      const float* product = buffers.products.row<float>(i);
      float* sums = buffers.sums.row<float>(picks[i].row);
      for (int column = 0; column < columns; column += kLanes) {
        store(sums + column, multiplyAdd(load(product + column), splat(picks[i].weight), load(sums + column)));
      }
    });
  }

  ExpertsOp op_;
  Workspace& workspace_;
};

}  // namespace

Kernel compile(const ExpertsOp& op, Workspace& workspace) { return Experts(op, workspace); }

}  // namespace octavo::cpu::OCTAVO_ISA
