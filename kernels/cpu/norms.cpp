// The norms. A backward task leaves its share of a weight's gradient in its own row of `d_weights`.
#include "norms.h"

static void center(float* out, const float* x, Int width) {
  Vec total = 0;
  EACH_VECTOR(i, n, width) total += load(x + i, n);
  float mean = sum(total) / width;
  EACH_VECTOR(i, n, width) store(out + i, load(x + i, n) - mean, n);
}

static void add(float* out, const float* a, const float* b, Int width) {
  EACH_VECTOR(i, n, width) store(out + i, load(a + i, n) + load(b + i, n), n);
}

struct AddNorm {
  Rows rows;
  Floats out, total, residual, branch, weight, bias;
  double eps;

  void run(Int task) const {
    EACH_ROW(row) {
      if (branch) add(total[row], residual[row], branch[row], rows.width);
      if (bias) center(out[row], total[row], rows.width);
      rms_norm(out[row], bias ? out[row] : total[row], weight.data, rows.width, eps);
      if (bias) add(out[row], out[row], bias.data, rows.width);
    }
  }
};
KERNEL(add_norm, AddNorm)

struct AddNormBackward {
  Rows rows;
  Floats d, d_weights, d_out, d_total, total, weight, bias;
  double eps;

  void run(Int task) const {
    clear(d_weights[task], rows.width);
    EACH_ROW(row) {
      if (bias) center(d[row], total[row], rows.width);
      rms_norm_backward(d[row], d_weights[task], d_out[row], bias ? d[row] : total[row], weight.data, rows.width, eps);
      if (bias) center(d[row], d[row], rows.width);
      if (d_total) add(d[row], d[row], d_total[row], rows.width);
    }
  }
};
KERNEL(add_norm_backward, AddNormBackward)

// Norms each group of `size` channels alone.
struct GroupNorm {
  Rows rows;
  Floats out, x, weight;
  Int size;
  double eps;

  void run(Int task) const {
    EACH_ROW(row) {
      for (Int i = 0; i < rows.width; i += size) rms_norm(out[row] + i, x[row] + i, weight.data + i, size, eps);
    }
  }
};
KERNEL(group_norm, GroupNorm)

struct GroupNormBackward {
  Rows rows;
  Floats dx, d_weights, d_out, x, weight;
  Int size;
  double eps;

  void run(Int task) const {
    clear(d_weights[task], rows.width);
    EACH_ROW(row) {
      for (Int i = 0; i < rows.width; i += size) {
        rms_norm_backward(dx[row] + i, d_weights[task] + i, d_out[row] + i, x[row] + i, weight.data + i, size, eps);
      }
    }
  }
};
KERNEL(group_norm_backward, GroupNormBackward)
