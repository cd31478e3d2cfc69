// c = a b or c += a b, for the two products of a linear layer's backward pass. `a` has any strides.
#include "matmul.h"

template <class T>
struct Matmul {
  Floats c, a;
  Int row_step, depth_step;  // of a
  Matrix<T> b;
  Int height, width, depth, accumulate;
  Int task_rows, task_columns;

  void run(Int task) const {
    Int across = ceil_div(width, task_columns), top = task / across * task_rows, left = task % across * task_columns;
    Int rows = min(task_rows, height - top), columns = min(task_columns, width - left);
    Floats own = {c[top] + left, c.stride};
    Matrix<T> right = {b.data + left, b.stride};
    for (Int row = 0; row < rows && !accumulate; row++) clear(own[row], columns);
    auto number = [&](Int row, Int k) {
      const float* at = a.data + (top + row) * row_step + k * depth_step;
      __builtin_prefetch(at + 12 * row_step);  // two tiles on
      return *at;
    };
    matmul(rows, columns, depth, number, vectors(right), added_to(own));
  }
};
KERNEL(matmul_float32, Matmul<float>)
KERNEL(matmul_bfloat16, Matmul<bf16>)
