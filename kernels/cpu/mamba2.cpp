// Mamba-2 around the recurrence of ssd.h.
#include "kernel.h"

struct Mamba2Steps {
  Rows rows;
  Floats dt, decay, raw_dt, dt_bias, a_log;
  double low, high;  // of dt

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) {
      Vec step = softplus(load(raw_dt[row] + i, n) + load(dt_bias.data + i, n));
      step = at_most(at_least(step, float(low)), float(high));
      store(dt[row] + i, step, n);
      store(decay[row] + i, exp(-step * exp(load(a_log.data + i, n))), n);
    }
  }
};
KERNEL(mamba2_steps, Mamba2Steps)

// Turns `d_log_decay` into each token's share of the gradient of `a_log`.
struct Mamba2StepsBackward {
  Rows rows;
  Floats d_raw_dt, d_log_decay, d_weight, dt, raw_dt, dt_bias, a_log;
  double low, high;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, rows.width) {
      Vec step = load(dt[row] + i, n), by_decay = load(d_log_decay[row] + i, n) * -exp(load(a_log.data + i, n));
      Vec slope = sigmoid(load(raw_dt[row] + i, n) + load(dt_bias.data + i, n));
      Vec d = (by_decay + load(d_weight[row] + i, n)) * slope;
      store(d_raw_dt[row] + i, step > float(low) && step < float(high) ? d : Vec(0), n);
      store(d_log_decay[row] + i, by_decay * step, n);
    }
  }
};
KERNEL(mamba2_steps_backward, Mamba2StepsBackward)
