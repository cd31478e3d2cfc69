// Mamba-3 around the recurrence of ssd.h, in the terms of backends/interface/mamba3.py. A task takes one head of one
// sequence. Pairs of neighbouring values are complex numbers.
#pragma once
#include "norms.h"
#include "ssd.h"

INLINE Vec complex_product(Vec a, Vec b) {
  Vec product;
  product.even = a.even * b.even - a.odd * b.odd;
  product.odd = a.even * b.odd + a.odd * b.even;
  return product;
}

INLINE Vec conjugate(Vec a) {
  a.odd = -a.odd;
  return a;
}

struct Mamba3 {
  Batch batch;
  Int heads, head_dim, groups, size, rank, angles, mimo, heavy_tail;
  double eps, a_floor;
  Floats z, x, b, c, raw_dt, a, trap, angle;
  Floats dt_bias, skip, b_gain, c_gain, b_bias, c_bias, gain, mimo_x, mimo_z, mimo_o;
  // For each token, head and rank: its own keys, queries and values, and the previous token's keys and values.
  Floats keys, queries, values, earlier_keys, earlier_values;
  Floats turns, decay, weight;

  // What a head keeps of the last token, or the gradient of that.
  struct Last {
    float *k, *x, *turn, *own;
  };

  Int last_width() const { return rank * size + head_dim + 2 * angles + 1; }

  Last last_at(float* k) const {
    float *x = k + rank * size, *turn = x + head_dim;
    return {k, x, turn, turn + 2 * angles};
  }

  float* key(Floats rows, Int row, Int head, Int r) const { return rows[row] + (head * rank + r) * size; }
  float* value(Floats rows, Int row, Int head, Int r) const { return rows[row] + (head * rank + r) * head_dim; }
  float* raw_key(Floats rows, Int row, Int head, Int r) const {
    return rows[row] + (r * groups + head / (heads / groups)) * size;
  }

  // A head's rows lie too far apart for the hardware to foresee them. It has `width` values for each rank in a row.
  INLINE void prefetch(Int row, Int head, Int width, auto... tensors) const {
    for (Int i = 0; i < rank * width; i += LINE) (__builtin_prefetch(tensors[row] + head * rank * width + i), ...);
  }

  // Of mimo_x, mimo_z or mimo_o.
  INLINE Vec factor(Floats factors, Int head, Int r, Int i, Int n) const {
    return factors ? load(factors[head] + r * head_dim + i, n) : Vec(1);
  }

  // tanh of each pair's angle, in both of its lanes.
  INLINE Vec pace(Int row, Int i, Int n) const {
    Vec twice;
    twice.even = twice.odd = load(angle[row] + i / 2, n / 2).lo;
    return tanh(twice);
  }

  struct Step {
    float dt, dt_slope, lam, rate, rate_slope;
  };

  Step step_at(Int row, Int head) const {
    Vec raw = 0;
    raw.xyz = {raw_dt[row][head] + dt_bias.data[head], trap[row][head], a[row][head]};
    Vec soft = softplus(raw), slope = sigmoid(raw);
    Step step = {soft.x, slope.x, slope.y, soft.z, slope.z};
    if (heavy_tail) {
      step.rate = raw.z < 0 ? 1 / (1 - raw.z) : 1 + raw.z;
      step.rate_slope = raw.z < 0 ? step.rate * step.rate : 1;
    }
    if (step.rate <= float(a_floor)) step.rate = a_floor, step.rate_slope = 0;
    return step;
  }
};
