#include "mamba3.h"

// Makes the recurrence's inputs, and moves `state`, which is the heads' last tokens, along.
struct Mamba3Prepare : Mamba3 {
  Carry state;

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, slot = batch.slot(sequence), tokens = batch.tokens(sequence);
    Last last = last_at(state.final[slot] + head * last_width());
    copy(last.k, state.initial.at(slot, head * last_width()), last_width());
    for (Int t = 0; t < tokens; t++) {
      Int row = sequence * batch.length + t;
      bool starts = batch.positions[sequence][t] == 0;
      if (starts) clear(last.k, last_width());

      prefetch(row + 2, head, size, keys, queries, earlier_keys);
      prefetch(row + 2, head, head_dim, values, earlier_values, x, turns);
      Step step = step_at(row, head);
      float own = step.lam * step.dt, kept = decay[row][head] = exp(Vec(-step.dt * step.rate))[0];
      weight[row][head] = starts ? 0 : kept * (*last.own + step.dt - own);
      *last.own = own;

      turn_on(last.turn, row, step.dt);
      copy(turns[row] + head * 2 * angles, last.turn, 2 * angles);
      for (Int r = 0; r < rank; r++) {
        make_key(key(keys, row, head, r), raw_key(b, row, head, r), b_gain.data, b_bias[head] + r * size, last.turn);
        make_key(key(queries, row, head, r), raw_key(c, row, head, r), c_gain.data, c_bias[head] + r * size, last.turn);
        EACH_VECTOR(i, n, head_dim) {
          Vec scale = factor(mimo_x, head, r, i, n);
          store(value(values, row, head, r) + i, load(x[row] + head * head_dim + i, n) * scale, n);
          store(value(earlier_values, row, head, r) + i, load(last.x + i, n) * scale, n);
        }
      }
      copy(key(earlier_keys, row, head, 0), last.k, rank * size);
      copy(last.k, key(keys, row, head, 0), rank * size);
      copy(last.x, x[row] + head * head_dim, head_dim);
    }
  }

  // A turn of 0, as in a fresh state, counts as 1. One step of Newton's method keeps its length at 1.
  void turn_on(float* turn, Int row, float dt) const {
    EACH_VECTOR(i, n, 2 * angles) {
      Turn by = turn_by(pace(row, i, n) * (dt / 2));
      Vec before = load(turn + i, n), further;
      auto length = before.even * before.even + before.odd * before.odd;
      before.even = length == 0 ? 1.f : before.even;
      further.even = by.cos.even, further.odd = by.sin.odd;
      Vec after = complex_product(before, further), correction;
      correction.even = correction.odd = 1.5f - 0.5f * (after.even * after.even + after.odd * after.odd);
      store(turn + i, after * correction, n);
    }
  }

  void make_key(float* out, const float* raw, const float* gain, const float* bias, const float* turn) const {
    float scale = inverse_rms(raw, size, eps);
    auto biased = [&](Int i, Int n) { return load(raw + i, n) * scale * load(gain + i, n) + load(bias + i, n); };
    EACH_VECTOR(i, n, size) {
      Vec pairs;
      if (mimo) pairs.even = biased(i / 2, n / 2).lo, pairs.odd = biased((size + i) / 2, n / 2).lo;
      else pairs = biased(i, n);
      store(out + i, pairs, n);
    }
    EACH_VECTOR(i, n, 2 * angles) store(out + i, complex_product(load(out + i, n), load(turn + i, n)), n);
  }
};
KERNEL(mamba3_prepare, Mamba3Prepare)

// Adds each token's own share to the recurrence's y, and gates it.
struct Mamba3Finish : Mamba3 {
  Floats out, y;

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, tokens = batch.tokens(sequence);
    for (Int t = 0; t < batch.length; t++) {
      Int row = sequence * batch.length + t;
      clear(out[row] + head * head_dim, head_dim);
      if (t < tokens) finish(row, head);
    }
  }

  void finish(Int row, Int head) const {
    prefetch(row + 2, head, size, keys, queries);
    prefetch(row + 2, head, head_dim, values, y, z, out);
    Step step = step_at(row, head);
    for (Int r = 0; r < rank; r++) {
      float* total = value(y, row, head, r);
      for (Int s = 0; s < rank; s++) {
        float mix = step.lam * step.dt * dot(key(queries, row, head, r), key(keys, row, head, s), size);
        if (r == s) mix += skip.data[head];
        EACH_VECTOR(i, n, head_dim) add_to(total + i, mix * load(value(values, row, head, s) + i, n), n);
      }
      float scale = gain ? inverse_rms(total, head_dim, eps) : 1;
      EACH_VECTOR(i, n, head_dim) {
        Int column = head * head_dim + i;
        Vec normed = gain ? load(total + i, n) * scale * load(gain.data + column, n) : load(total + i, n);
        Vec opened = silu(load(z[row] + column, n) * factor(mimo_z, head, r, i, n));
        add_to(out[row] + column, normed * opened * factor(mimo_o, head, r, i, n), n);
      }
    }
  }
};
KERNEL(mamba3_finish, Mamba3Finish)
