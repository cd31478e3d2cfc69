// c = a b or c += a b, for the two products of a linear layer's backward pass. `a` has any strides.
#include "kernel.h"

template <class T>
struct Matmul {
  Floats c, a;
  Int row_step, depth_step;  // of a
  Matrix<T> b;
  Int height, width, depth, accumulate;
  Int task_rows, task_columns;

  static constexpr Int DEPTH = 256, TILE = 6;  // a panel of b stays in the L1 cache, and a tile of c in registers

  void run(Int task) const {
    Int across = ceil_div(width, task_columns), top = task / across * task_rows, left = task % across * task_columns;
    Int bottom = min(height, top + task_rows), right = min(width, left + task_columns);
    Vec panel[DEPTH][2];
    for (Int first = 0; first < depth; first += DEPTH) {
      Int count = min(DEPTH, depth - first);
      for (Int column = left; column < right; column += 2 * LANES) {
        for (Int k = 0; k < count; k++) {
          UNROLL for (int v = 0; v < 2; v++) {
            panel[k][v] = load(b[first + k] + column + v * LANES, width - column - v * LANES);
          }
        }
        for (Int row = top; row < bottom; row += TILE) multiply_tile(panel, row, bottom, column, first, count);
      }
    }
  }

  INLINE void multiply_tile(const Vec (*panel)[2], Int row, Int bottom, Int column, Int first, Int count) const {
    const float* from[TILE];
    UNROLL for (int r = 0; r < TILE; r++) from[r] = a.data + min(row + r, bottom - 1) * row_step + first * depth_step;
    Vec tile[TILE][2] = {};
    for (Int k = 0, offset = 0; k < count; k++, offset += depth_step) {
      UNROLL for (int r = 0; r < TILE; r++) {
        UNROLL for (int v = 0; v < 2; v++) tile[r][v] += from[r][offset] * panel[k][v];
      }
    }
    UNROLL for (int r = 0; r < TILE; r++) {
      if (row + r >= bottom) break;
      UNROLL for (int v = 0; v < 2; v++) {
        float* to = c[row + r] + column + v * LANES;
        Int n = width - column - v * LANES;
        store(to, first || accumulate ? load(to, n) + tile[r][v] : tile[r][v], n);
      }
    }
  }
};
KERNEL(matmul_float32, Matmul<float>)
KERNEL(matmul_bfloat16, Matmul<bf16>)
