// What these kernels write starts as zeros. A parameter's gradient has a row for each sequence.
#include "mamba3.h"

struct Mamba3FinishBackward : Mamba3 {
  Floats dy, dz, d_gain, d_mimo_z, d_mimo_o, d_out, y;

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, tokens = batch.tokens(sequence), first = head * head_dim;
    for (Int row = sequence * batch.length; row < sequence * batch.length + tokens; row++) {
      for (Int r = 0; r < rank; r++) {
        float *total = value(y, row, head, r), *d_total = value(dy, row, head, r);
        float scale = gain ? inverse_rms(total, head_dim, eps) : 1;
        EACH_VECTOR(i, n, head_dim) {
          Vec normed = gain ? load(total + i, n) * scale * load(gain.data + first + i, n) : load(total + i, n);
          Vec raw = load(z[row] + first + i, n), gate = raw * factor(mimo_z, head, r, i, n), opened = silu(gate);
          Vec d = load(d_out[row] + first + i, n), d_gated = d * factor(mimo_o, head, r, i, n);
          Vec d_gate = d_gated * normed * silu_slope(gate);
          store(d_total + i, d_gated * opened, n);
          add_to(dz[row] + first + i, d_gate * factor(mimo_z, head, r, i, n), n);
          if (mimo_z) add_to(value(d_mimo_z, sequence, head, r) + i, d_gate * raw, n);
          if (mimo_o) add_to(value(d_mimo_o, sequence, head, r) + i, d * normed * opened, n);
        }
        if (gain) rms_norm_backward(d_total, d_gain[sequence] + first, d_total, total, gain.data + first, head_dim, eps);
      }
    }
  }
};
KERNEL(mamba3_finish_backward, Mamba3FinishBackward)

// Walks back from the last token, with `d_state.initial` as the gradient of the head's last token. On the way, its
// turn's place holds the gradient of theta in the odd lanes. Each head has its own share of the gradients of the gains
// and the angles, and of b and c, whose rows are (rank, heads, size).
struct Mamba3PrepareBackward : Mamba3 {
  Floats dx, db, dc, d_raw_dt, d_a, d_trap, d_angle;
  Floats d_skip, d_b_gain, d_c_gain, d_b_bias, d_c_bias, d_mimo_x;
  Floats dy, d_earlier_values, d_earlier_keys, d_queries, d_log_decay, d_weight;
  Floats initial;
  Carry d_state;

  struct Place {
    Int sequence, row, head;
  };

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, tokens = batch.tokens(sequence), first = sequence * batch.length;
    Last d_last = last_at(d_state.initial[sequence] + head * last_width());
    copy(d_last.k, d_state.final.at(sequence, head * last_width()), last_width());
    if (!tokens) return;
    const float* turn = turns[first + tokens - 1] + head * 2 * angles;
    EACH_VECTOR(i, n, 2 * angles) {
      store(d_last.turn + i, complex_product(conjugate(load(turn + i, n)), load(d_last.turn + i, n)), n);
    }

    Last before = initial && batch.positions[sequence][0] ? last_at(initial[sequence] + head * last_width()) : Last{};
    for (Int t = tokens - 1; t >= 0; t--) {
      Place at = {sequence, first + t, head};
      bool starts = batch.positions[sequence][t] == 0;
      prefetch(at.row - 2, head, size, keys, queries, d_earlier_keys, d_queries, db, dc);
      prefetch(at.row - 2, head, head_dim, values, dy, d_earlier_values, dx, x, turns);
      Step step = step_at(at.row, head);
      float d_own = *d_last.own + mix_backward(at, d_last, step.lam * step.dt);
      for (Int r = 0; r < rank; r++) {
        key_backward(at, r, db, d_b_gain, d_b_bias, d_last.k + r * size, d_last.turn, keys, b, b_gain);
        key_backward(at, r, dc, d_c_gain, d_c_bias, key(d_queries, at.row, head, r), d_last.turn, queries, c, c_gain);
      }
      float d_dt = turn_backward(at, d_last.turn, step.dt);
      *d_last.own = step_backward(at, step, d_dt, d_own, starts);

      copy(d_last.k, key(d_earlier_keys, at.row, head, 0), rank * size);
      clear(d_last.x, head_dim);
      for (Int r = 0; r < rank; r++) {
        const float* earlier_x = t ? x[at.row - 1] + head * head_dim : before.x;
        value_backward(at, r, d_last.x, value(d_earlier_values, at.row, head, r), 1, earlier_x);
      }
      if (starts) clear(d_last.turn, 2 * angles);
    }

    EACH_VECTOR(i, n, 2 * angles) {
      Vec d_theta = load(d_last.turn + i, n);
      d_theta.even = 0;
      store(d_last.turn + i, before.turn ? complex_product(load(before.turn + i, n), d_theta) : Vec(0), n);
    }
  }

  // For a value r that was made from `source`, and whose gradient is `scale` times `d_value`.
  void value_backward(Place at, Int r, float* d_source, const float* d_value, float scale, const float* source) const {
    EACH_VECTOR(i, n, head_dim) {
      Vec d = scale * load(d_value + i, n);
      add_to(d_source + i, d * factor(mimo_x, at.head, r, i, n), n);
      if (mimo_x && source) add_to(value(d_mimo_x, at.sequence, at.head, r) + i, d * load(source + i, n), n);
    }
  }

  // Of the token's own share of y. Fills dx, adds to the gradients of the keys and queries, and returns that of `own`.
  float mix_backward(Place at, Last d_last, float own) const {
    auto [sequence, row, head] = at;
    float d_own = 0, *d_x = dx[row] + head * head_dim;
    copy(d_x, d_last.x, head_dim);
    for (Int r = 0; r < rank; r++) {
      const float *d_read = value(dy, row, head, r), *q = key(queries, row, head, r);
      for (Int s = 0; s < rank; s++) {
        const float* k = key(keys, row, head, s);
        float score = dot(q, k, size), d_mix = dot(d_read, value(values, row, head, s), head_dim);
        d_own += d_mix * score;
        if (r == s) d_skip[sequence][head] += d_mix;
        value_backward(at, s, d_x, d_read, own * score + (r == s ? skip.data[head] : 0), x[row] + head * head_dim);
        EACH_VECTOR(i, n, size) {
          add_to(d_last.k + s * size + i, d_mix * own * load(q + i, n), n);
          add_to(key(d_queries, row, head, r) + i, d_mix * own * load(k + i, n), n);
        }
      }
    }
    return d_own;
  }

  // Overwrites `d_key`, and adds to `d_theta`.
  void key_backward(
      Place at, Int r, Floats d_raw, Floats d_gain, Floats d_bias, float* d_key, float* d_theta, Floats made, Floats raw,
      Floats gain) const {
    auto [sequence, row, head] = at;
    EACH_VECTOR(i, n, 2 * angles) {
      Vec d = load(d_key + i, n);
      add_to(d_theta + i, complex_product(conjugate(load(key(made, row, head, r) + i, n)), d), n);
      store(d_key + i, complex_product(d, conjugate(load(turns[row] + head * 2 * angles + i, n))), n);
    }
    float* d = d_raw[row] + (r * heads + head) * size;
    if (!mimo) copy(d, d_key, size);
    for (Int i = 0; mimo && i < size / 2; i++) d[i] = d_key[2 * i], d[size / 2 + i] = d_key[2 * i + 1];
    EACH_VECTOR(i, n, size) add_to(key(d_bias, sequence, head, r) + i, load(d + i, n), n);
    rms_norm_backward(d, d_gain[sequence] + head * size, d, raw_key(raw, row, head, r), gain.data, size, eps);
  }

  // Fills the angles' gradient, and returns dt's.
  float turn_backward(Place at, const float* d_theta, float dt) const {
    constexpr float PI = 3.14159265f;
    Vec d_dt = 0;
    EACH_VECTOR(i, n, 2 * angles) {
      Vec d = PI * load(d_theta + i, n), tangent = pace(at.row, i, n), d_raw = 0;
      d_dt.odd += d.odd * tangent.odd;
      d_raw.lo = (d * dt * (1 - tangent * tangent)).odd;
      store(d_angle[at.row] + at.head * angles + i / 2, d_raw, min(n, LANES) / 2);
    }
    return sum(d_dt);
  }

  // Fills the gradients of raw_dt, a and trap, and returns that of the previous token's `own`.
  float step_backward(Place at, Step step, float d_dt, float d_own, bool starts) const {
    auto [sequence, row, head] = at;
    float d_log = d_log_decay[row][head] + d_weight[row][head] * weight[row][head];
    float d_sum = starts ? 0 : d_weight[row][head] * decay[row][head];
    d_own -= d_sum;
    d_raw_dt[row][head] = (d_dt + d_sum + d_own * step.lam - d_log * step.rate) * step.dt_slope;
    d_a[row][head] = -d_log * step.dt * step.rate_slope;
    d_trap[row][head] = d_own * step.dt * step.lam * (1 - step.lam);
    return d_sum;
  }
};
KERNEL(mamba3_prepare_backward, Mamba3PrepareBackward)
