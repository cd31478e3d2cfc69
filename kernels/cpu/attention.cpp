// Attention at inference. Every query walks its keys alone, so prefill and decoding have the same bits.
#include "kernel.h"

constexpr Int PAGE = 64;

struct Rotate {
  Rows rows;
  Floats x;
  Batch batch;
  Matrix<double> rates;  // turns for each position
  Int pairs, heads, head_dim;

  void run(Int task) const {
    EACH_ROW(row) EACH_VECTOR(i, n, pairs) {
      Vector<double> turns = load(rates.data + i, n) * double(batch.positions[row / batch.length][row % batch.length]);
      Turn turn = turn_by(__builtin_convertvector(turns - __builtin_elementwise_roundeven(turns), Vec));
      for (Int head = 0; head < heads; head++) {
        float* first = x[row] + head * head_dim + i;
        Vec a = load(first, n), b = load(first + pairs, n);
        store(first, a * turn.cos - b * turn.sin, n);
        store(first + pairs, a * turn.sin + b * turn.cos, n);
      }
    }
  }
};
KERNEL(rotate, Rotate)

struct KvAppend {
  Rows rows;
  Floats kv, pages;
  Batch batch;
  Ints page_table;

  void run(Int task) const {
    EACH_ROW(row) {
      Int sequence = row / batch.length, position = batch.positions[sequence][row % batch.length];
      if (position >= 0) copy(pages[page_table[sequence][position / PAGE] * PAGE + position % PAGE], kv[row], rows.width);
    }
  }
};
KERNEL(kv_append, KvAppend)

// A task takes one head for up to `task_tokens` tokens of one sequence, which share each page while it is in the cache.
struct PagedAttention {
  static constexpr Int MAX_TOKENS = 32;

  Floats y, q, pages;
  Batch batch;
  Ints page_table;
  Int heads, key_heads, head_dim;
  double scale;

  // The softmax so far: the highest score, and the sum of exp(score - highest).
  struct Softmax {
    float highest = -__builtin_inff(), total = 0;
  };

  void run(Int task) const {
    Int blocks = ceil_div(batch.length, MAX_TOKENS), head = task % heads, sequence = task / heads / blocks;
    Int start = task / heads % blocks * MAX_TOKENS, count = min(MAX_TOKENS, batch.length - start);
    Int row = sequence * batch.length + start, column = head * head_dim, last = -1;
    const int* positions = batch.positions[sequence] + start;
    Softmax softmax[MAX_TOKENS];
    for (Int t = 0; t < count; t++) {
      clear(y[row + t] + column, head_dim);
      if (positions[t] > last) last = positions[t];
    }
    for (Int first = 0; first <= last; first += PAGE) {
      Floats keys = {pages[page_table[sequence][first / PAGE] * PAGE] + head / (heads / key_heads) * head_dim, pages.stride};
      for (Int t = 0; t < count; t++) {
        Int seen = min(PAGE, positions[t] + 1 - first);
        float *out = y[row + t] + column, *query = q[row + t] + column;
        if (seen <= 0) continue;
        if (head_dim == 64) attend(out, softmax[t], query, keys, seen, 64);  // the usual sizes unroll
        else if (head_dim == 128) attend(out, softmax[t], query, keys, seen, 128);
        else attend(out, softmax[t], query, keys, seen, head_dim);
      }
    }
    for (Int t = 0; t < count && positions[t] >= 0; t++) {
      float* out = y[row + t] + column;
      EACH_VECTOR(i, n, head_dim) store(out + i, load(out + i, n) / softmax[t].total, n);
    }
  }

  INLINE void attend(float* out, Softmax& softmax, const float* query, Floats keys, Int seen, Int head_dim) const {
    float weights[PAGE];
    Quad highs = softmax.highest;
    for (Int key = 0; key < seen; key += 4) {
      Vec products[4] = {};
      EACH_VECTOR(i, n, head_dim) {
        UNROLL for (int j = 0; j < 4; j++) products[j] += load(query + i, n) * load(keys[min(key + j, seen - 1)] + i, n);
      }
      Quad scores = sums(products) * float(scale);
      store(weights + key, scores, 4);
      highs = scores > highs ? scores : highs;
    }

    float highest = __builtin_reduce_max(highs);
    Vec total = 0;
    EACH_VECTOR(i, n, seen) {
      store(weights + i, exp(load(weights + i, n) - highest));
      total += load(weights + i, n);
    }
    float kept = exp(Vec(softmax.highest - highest))[0];
    softmax = {highest, softmax.total * kept + sum(total)};

    Floats values = {keys.data + key_heads * head_dim, keys.stride};
    for (Int i = 0; i < head_dim; i += 4 * LANES) {
      Vec mixed[4];
      UNROLL for (int j = 0; j < 4; j++) mixed[j] = kept * load(out + i + j * LANES, head_dim - i - j * LANES);
      for (Int key = 0; key < seen; key++) {
        UNROLL for (int j = 0; j < 4; j++) {
          mixed[j] += weights[key] * load(values[key] + i + j * LANES, head_dim - i - j * LANES);
        }
      }
      UNROLL for (int j = 0; j < 4; j++) store(out + i + j * LANES, mixed[j], head_dim - i - j * LANES);
    }
  }
};
KERNEL(paged_attention, PagedAttention)
