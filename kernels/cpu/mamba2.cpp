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

// Moves the tokens that a GPU left pending into S. A task takes one sequence.
struct Mamba2AddPending {
  Batch batch;
  Int heads, head_dim, groups, size, capacity;
  Floats state, tokens, tags, a_log;
  Int token_width, tags_width;

  void run(Int sequence) const {
    Int position = batch.positions[sequence][0], slot = batch.slot(sequence);
    if (position < 0) return;
    for (Int t = 0; t < capacity; t++) {
      float *x = tokens[slot] + t * token_width, *b = x + heads * head_dim, *dt = b + groups * size;
      for (Int head = 0; head < heads; head++) {
        if (dt[head] == 0) continue;
        if (t < position % capacity) add(state[slot], x, b + head / (heads / groups) * size, dt[head], head);
        dt[head] = 0;
      }
    }
    clear(tags[slot], tags_width);
  }

  void add(float* s, const float* x, const float* b, float dt, Int head) const {
    Vec decay = exp(-dt * exp(Vec(a_log.data[head])));
    for (Int channel = head * head_dim; channel < (head + 1) * head_dim; channel++) {
      float* own = s + channel * size;
      EACH_VECTOR(i, n, size) store(own + i, decay * load(own + i, n) + dt * x[channel] * load(b + i, n), n);
    }
  }
};
KERNEL(mamba2_add_pending, Mamba2AddPending)
