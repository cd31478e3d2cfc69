#include "kernel.h"

struct AdamW {
  Int size, task_size;
  Floats master;
  Matrix<bf16> narrow;
  Floats grads, moments;
  double gradient_factor, mean_rate, square_rate, square_correction, eps, shrink, step;

  void run(Int task) const {
    Int first = task * task_size, count = min(task_size, size - first);
    if (gradient_factor) update(first, count);
    clear(grads.data + first, count);
  }

  void update(Int first, Int count) const {
    float *weights = master.data + first, *means = moments[0] + first, *squares = moments[1] + first;
    EACH_VECTOR(i, n, count) {
      Vec grad = load(grads.data + first + i, n) * float(gradient_factor);
      Vec mean = load(means + i, n), square = load(squares + i, n);
      mean += float(mean_rate) * (grad - mean);
      square += float(square_rate) * (grad * grad - square);
      Vec spread = __builtin_elementwise_sqrt(square / float(square_correction)) + float(eps);
      store(weights + i, load(weights + i, n) * float(shrink) - float(step) * mean / spread, n);
      store(means + i, mean, n);
      store(squares + i, square, n);
    }
    for (Int i = 0; narrow && i < count; i++) {
      u32 bits = __builtin_bit_cast(u32, weights[i]);
      narrow.data[first + i].bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and ties to even
    }
  }
};
KERNEL(adamw, AdamW)
