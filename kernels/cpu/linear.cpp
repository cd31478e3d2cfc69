// y = x weight^T + bias. An output has one order of sums for any number of tokens: each lane adds its columns of a span
// in turn, then the lanes are added, and the span joins the output.
#include "weights.h"

using Panel = Vec[SPAN / LANES][4];        // a span of four rows, in f32
constexpr Int PANELS = 16;                 // that stay in the L2 cache
constexpr int TILE = LANES == 16 ? 6 : 3;  // tokens whose sums fit the registers

struct Range {
  Int first, end;
};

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

  // A tile's inputs stay in the L1 cache while the panels pass by. The tokens that fill no tile go in smaller ones.
  template <int TOKENS = TILE>
  __attribute__((noinline)) void multiply(const Panel* panels, Range among, Range rows, Range columns) const {
    for (; among.first + TOKENS <= among.end; among.first += TOKENS) {
      for (Int output = rows.first; output < rows.end; output += 4) {
        multiply_tile<TOKENS>(panels[(output - rows.first) / 4], among.first, output, columns.first, columns.end);
      }
    }
    if constexpr (TOKENS > 1) multiply<TOKENS == TILE ? 2 : 1>(panels, among, rows, columns);
  }
};

template <class Weights>
struct Linear : Product {
  Weights weights;

  void run(Int task) const {
    Int across = ceil_div(outputs, task_outputs), token = task / across * task_tokens;
    Int begin = task % across * task_outputs, stop = min(outputs, begin + task_outputs);
    if (tokens > 1) return through_panels({token, min(tokens, token + task_tokens)}, begin, stop);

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

  // Several tokens share the work of unpacking. Few of them take one panel at a time, so that prefetching keeps up.
  void through_panels(Range among, Int begin, Int stop) const {
    Panel panels[PANELS];
    Int height = among.end - among.first > 8 * TILE ? 4 * PANELS : 4;
    for (Int top = begin; top < stop; top += height) {
      Int bottom = min(stop, top + height);
      for (Int first = 0; first < inputs; first += SPAN) {
        Int end = min(inputs, first + SPAN);
        for (Int output = top; output < bottom; output += 4) {
          Vec(*next)[4] = panels[(output - top) / 4];
          read(output, first, end, [&](Int, const Vec (&w)[4]) {
            UNROLL for (int r = 0; r < 4; r++) (*next)[r] = w[r];
            next++;
          });
        }
        multiply(panels, among, {top, bottom}, {first, end});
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
