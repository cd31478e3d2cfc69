// The depthwise causal convolution. A task takes one sequence's BLOCK channels.
#include "kernel.h"

struct Convolution {
  static constexpr Int BLOCK = 256, MAX_TAPS = 8;
  static constexpr Int AHEAD = 4;  // tokens that are prefetched: their rows lie too far apart for the hardware to do it
  using Taps = float[MAX_TAPS][BLOCK];

  Batch batch;
  Int channels, taps, activate;
  Floats x, weight, bias;
  Carry state;

  struct Part {
    Int sequence, left, width;
  };

  Part part_of(Int task, Taps& filter) const {
    Int blocks = ceil_div(channels, BLOCK), left = task % blocks * BLOCK, width = min(BLOCK, channels - left);
    for (Int k = 0; k < taps; k++) {
      for (Int i = 0; i < width; i++) filter[k][i] = weight[left + i][k];
    }
    return {task / blocks, left, width};
  }

  // Token t of a sequence among `rows`, or for a negative t in `earlier`, which is a state.
  INLINE float* token(Floats rows, Floats earlier, Part part, Int t) const {
    if (t >= 0) return rows[part.sequence * batch.length + t] + part.left;
    return earlier.at(batch.slot(part.sequence), (taps - 1 + t) * channels + part.left);
  }

  // What each tap sees at token t. Null stands for nothing, as before the document's start.
  INLINE void window_at(const float* (&window)[MAX_TAPS], Part part, Int t) const {
    for (Int k = 0; k < taps; k++) {
      Int back = taps - 1 - k;
      window[k] = back <= batch.positions[part.sequence][t] ? token(x, state.initial, part, t - back) : nullptr;
    }
  }

  INLINE Vec filtered(const float* (&window)[MAX_TAPS], const Taps& filter, Part part, Int i, Int n) const {
    Vec total = bias ? load(bias.data + part.left + i, n) : Vec(0);
    for (Int k = 0; k < taps; k++) {
      if (window[k]) total += load(window[k] + i, n) * load(filter[k] + i, n);
    }
    return total;
  }
};

struct Conv : Convolution {
  Floats out;

  void run(Int task) const {
    Taps filter;
    const float* window[MAX_TAPS];
    Part part = part_of(task, filter);
    for (Int t = 0; t < batch.length; t++) {
      window_at(window, part, t);
      float* to = token(out, {}, part, t);
      EACH_VECTOR(i, n, part.width) {
        __builtin_prefetch(token(x, {}, part, t + AHEAD) + i);
        __builtin_prefetch(to + AHEAD * out.stride + i);
        Vec total = filtered(window, filter, part, i, n);
        store(to + i, activate ? silu(total) : total, n);
      }
    }
    if (!state.final) return;
    Floats earlier = batch.positions[part.sequence][0] ? state.initial : Floats{};
    for (Int t = 1 - taps, tokens = batch.tokens(part.sequence); t < 0; t++) {
      copy(token({}, state.final, part, t), token(x, earlier, part, tokens + t), part.width);
    }
  }
};
KERNEL(conv, Conv)

// Each sequence has a row of `d_weights` and of `d_biases`.
struct ConvBackward : Convolution {
  Floats dx, d_weights, d_biases, d_out;
  Carry d_state;

  void run(Int task) const {
    Taps filter, d_filter = {};
    const float* window[MAX_TAPS];
    Part part = part_of(task, filter);
    float d[BLOCK], *d_bias = d_biases[part.sequence] + part.left;
    clear(d_bias, part.width);
    for (Int t = d_state.initial ? 1 - taps : 0; t < batch.length; t++) {
      clear(token(dx, d_state.initial, part, t), part.width);
    }

    Int tokens = batch.tokens(part.sequence);
    for (Int t = 0; t < tokens; t++) {
      window_at(window, part, t);
      const float* from = token(d_out, {}, part, t);
      EACH_VECTOR(i, n, part.width) {
        __builtin_prefetch(token(x, {}, part, t + AHEAD) + i);
        __builtin_prefetch(from + AHEAD * d_out.stride + i);
        Vec slope = activate ? silu_slope(filtered(window, filter, part, i, n)) : Vec(1);
        store(d + i, load(from + i, n) * slope);
        add_to(d_bias + i, load(d + i), n);
      }
      for (Int k = 0; k < taps; k++) {
        Int back = taps - 1 - k;
        float* to = back <= batch.positions[part.sequence][t] ? token(dx, d_state.initial, part, t - back) : nullptr;
        EACH_VECTOR(i, n, part.width) {
          if (window[k]) add_to(d_filter[k] + i, load(d + i) * load(window[k] + i, n));
          if (to) add_to(to + i, load(d + i) * load(filter[k] + i, n), n);
        }
      }
    }

    for (Int t = 1 - taps; t < 0 && d_state.final; t++) {
      if (float* to = token(dx, d_state.initial, part, tokens + t)) {
        EACH_VECTOR(i, n, part.width) add_to(to + i, load(token({}, d_state.final, part, t) + i, n), n);
      }
    }
    for (Int i = 0; i < part.width; i++) {
      for (Int k = 0; k < taps; k++) d_weights[part.sequence][(part.left + i) * taps + k] = d_filter[k][i];
    }
  }
};
KERNEL(conv_backward, ConvBackward)
