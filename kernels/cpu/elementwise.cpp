// The embedding, the activations, and sums.
#include "kernel.h"

template <class T>
struct Embed {
  Rows rows;
  Floats out;
  Ints tokens;
  Matrix<T> table;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) store(out[row] + i, load(table[tokens.data[row]] + i, n), n);
  }
};
KERNEL(embed_float32, Embed<float>)
KERNEL(embed_bfloat16, Embed<bf16>)

// Adds row r of x to row `targets[r]` of `total`, or without targets to its only row. A task takes some columns.
struct AddRows {
  Floats total, x;
  Ints targets;
  Int height, width, task_columns;

  void run(Int task) const {
    Int left = task * task_columns;
    for (Int row = 0; row < height; row++) {
      float* to = total[targets ? targets.data[row] : 0] + left;
      EACH_VECTOR(i, n, min(task_columns, width - left)) add_to(to + i, load(x[row] + left + i, n), n);
    }
  }
};
KERNEL(add_rows, AddRows)

// A row of x is (groups, parts, size), and that of `out` is (groups, size): the sum over the parts.
struct AddParts {
  Rows rows;
  Floats out, x;
  Int parts, size;

  void run(Int task) const {
    EACH_ROW(row) {
      for (Int start = 0; start < rows.width; start += size) {
        EACH_VECTOR(i, n, size) {
          Vec total = 0;
          for (Int part = 0; part < parts; part++) total += load(x[row] + start * parts + part * size + i, n);
          store(out[row] + start + i, total, n);
        }
      }
    }
  }
};
KERNEL(add_parts, AddParts)

struct ScaledSum {
  Rows rows;
  Floats out, x, rest;
  double scale;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) {
      Vec scaled = float(scale) * load(x[row] + i, n);
      store(out[row] + i, rest ? scaled + load(rest[row] + i, n) : scaled, n);
    }
  }
};
KERNEL(scaled_sum, ScaledSum)

struct SquaredRelu {
  Rows rows;
  Floats out, x;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) {
      Vec positive = at_least(load(x[row] + i, n), 0.f);
      store(out[row] + i, positive * positive, n);
    }
  }
};
KERNEL(squared_relu, SquaredRelu)

struct Gate {
  Rows rows;
  Floats out, y, z;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) store(out[row] + i, load(y[row] + i, n) * silu(load(z[row] + i, n)), n);
  }
};
KERNEL(gate, Gate)

struct GateBackward {
  Rows rows;
  Floats dy, dz, d_out, y, z;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) {
      Vec d = load(d_out[row] + i, n), gate = load(z[row] + i, n);
      store(dz[row] + i, d * load(y[row] + i, n) * silu_slope(gate), n);
      store(dy[row] + i, d * silu(gate), n);
    }
  }
};
KERNEL(gate_backward, GateBackward)
