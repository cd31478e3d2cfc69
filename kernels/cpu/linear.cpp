// y = x weight^T + bias. An output has one order of sums for any number of tokens: each lane adds its columns of a span
// in turn, then the lanes are added, and the span joins the output.
#include "weights.h"

struct Product {
  Floats y, x, bias;
  Int tokens, outputs, inputs;
  Int task_tokens, task_outputs;

  INLINE void add_span(Int token, Int output, Int first, const Vec (&lanes)[4]) const {
    const float* before = first ? y[token] + output : bias.at(0, output);
    Quad earlier = before ? load_quad(before, outputs - output) : Quad(0);
    store(y[token] + output, sums(lanes) + earlier, outputs - output);
  }

  template <int TOKENS>
  INLINE void multiply_tile(const Vec (*panel)[4], Int token, Int output, Int first, Int end) const {
    Vec lanes[TOKENS][4] = {};
    auto step = [&](Int k, Int count) __attribute__((always_inline)) {
      Vec in[TOKENS];
      UNROLL for (int t = 0; t < TOKENS; t++) in[t] = load(x[token + t] + k, count);
      UNROLL for (int r = 0; r < 4; r++) {
        UNROLL for (int t = 0; t < TOKENS; t++) lanes[t][r] += (*panel)[r] * in[t];
      }
      panel++;
    };
    Int k = first;
    for (; k + LANES <= end; k += LANES) step(k, LANES);
    if (k < end) step(k, end - k);
    UNROLL for (int t = 0; t < TOKENS; t++) add_span(token + t, output, first, lanes[t]);
  }

  __attribute__((noinline)) void multiply(const Vec (*panel)[4], Int token, Int last, Int output, Int first, Int end) const {
    constexpr int TILE = LANES == 16 ? 6 : 3;  // tokens whose sums fit the registers
    for (; token + TILE <= last; token += TILE) multiply_tile<TILE>(panel, token, output, first, end);
    for (; token + 2 <= last; token += 2) multiply_tile<2>(panel, token, output, first, end);
    if (token < last) multiply_tile<1>(panel, token, output, first, end);
  }
};

template <class Weights>
struct Linear : Product {
  Weights weights;

  void run(Int task) const {
    Int across = ceil_div(outputs, task_outputs), token = task / across * task_tokens;
    Int begin = task % across * task_outputs, stop = min(outputs, begin + task_outputs);
    if (tokens > 1) return through_panels(token, min(tokens, token + task_tokens), begin, stop);

    // One token takes the weights straight from memory.
    for (Int output = begin; output < stop; output += 4) {
      for (Int first = 0; first < inputs; first += SPAN) {
        Int end = min(inputs, first + SPAN);
        Vec lanes[4] = {};
        read(output, first, end, [&](Int k, const Vec (&w)[4]) {
          Vec in = load(x.data + k, Weights::WHOLE_VECTORS ? LANES : end - k);
          UNROLL for (int r = 0; r < 4; r++) lanes[r] += w[r] * in;
        });
        add_span(0, output, first, lanes);
      }
    }
  }

  // Several tokens share the work of unpacking.
  void through_panels(Int token, Int last, Int begin, Int stop) const {
    Vec panel[SPAN / LANES][4];
    for (Int first = 0; first < inputs; first += SPAN) {
      Int end = min(inputs, first + SPAN);
      for (Int output = begin; output < stop; output += 4) {
        Vec(*next)[4] = panel;
        read(output, first, end, [&](Int, const Vec (&w)[4]) {
          UNROLL for (int r = 0; r < 4; r++) (*next)[r] = w[r];
          next++;
        });
        multiply(panel, token, last, output, first, end);
      }
    }
  }

  // Past the matrix's end, its last row is read again.
  INLINE void read(Int output, Int first, Int end, auto use) const {
    Int rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = min(output + r, outputs - 1);
    weights.read(rows, first, end, use);
  }
};
KERNEL(linear_float32, Linear<Dense<float>>)
KERNEL(linear_bfloat16, Linear<Dense<bf16>>)
KERNEL(linear_int8, Linear<Quantized<Format::INT8>>)
KERNEL(linear_fp8, Linear<Quantized<Format::FP8>>)
KERNEL(linear_int4, Linear<Quantized<Format::INT4>>)

// Puts inputs in the order of a quantised matrix's groups. A column of -1 gives 0.
struct GatherColumns {
  Rows rows;
  Floats out, x;
  Ints columns;

  void run(Int task) const {
    EACH_ROW(row) {
      for (Int i = 0; i < rows.width; i++) out[row][i] = columns.data[i] < 0 ? 0 : x[row][columns.data[i]];
    }
  }
};
KERNEL(gather_columns, GatherColumns)
