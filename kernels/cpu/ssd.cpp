#include "ssd.h"

// A task takes one head of one sequence. A tile of the state, four channels by a few vectors, stays in registers through
// a run of tokens.
struct SsdScan : Ssd {
  static constexpr Int RUN = 16;                   // tokens times the rank, whose keys and queries stay in the L1 cache
  static constexpr int WIDE = LANES == 16 ? 4 : 2;  // vectors
  static constexpr Int AHEAD = 1024;                // floats of the state that are prefetched

  Floats y;
  Carry state;

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, slot = batch.slot(sequence), tokens = batch.tokens(sequence);
    Int row = sequence * batch.length, column = head * rank * head_dim;
    const int* positions = batch.positions[sequence];
    float* own = state.final[slot] + head * head_dim * size;
    copy(own, state.initial.at(slot, head * head_dim * size), head_dim * size);
    for (Int t = 0, count; t < tokens; t += count) {
      if (!positions[t]) clear(own, head_dim * size);
      if (checkpoints && t % chunk() == 0) copy(checkpoint(sequence, head, t), own, head_dim * size);

      // A run ends before a checkpoint or a new document.
      Int most = min(min(ceil_div(RUN, rank), chunk() - t % chunk()), tokens - t);
      for (count = 1; count < most && positions[t + count];) count++;
      if (rank == 1) scan_run(own, head, row + t, count, 1);
      else scan_run(own, head, row + t, count, rank);
    }
    for (Int t = 0; t < tokens && skip; t++) {
      EACH_VECTOR(i, n, rank * head_dim) {
        add_to(y[row + t] + column + i, skip.data[head] * load(v[row + t] + column + i, n), n);
      }
    }
    for (Int t = tokens; t < batch.length; t++) clear(y[row + t] + column, rank * head_dim);
  }

  // A step is one rank of one token.
  struct Step {
    const float *key, *query, *values;
    float *out, decay, weight;
    Quad written;
    Vec products[4];
  };

  INLINE void scan_run(float* own, Int head, Int row, Int count, Int rank) const {
    Step steps[STEPS], *end = steps;
    for (Int t = row; t < row + count; t++) {
      for (Int r = 0; r < rank; r++, end++) {
        Int column = (head * rank + r) * head_dim, keys = keys_of(head) + r * size;
        end->key = k[t] + keys, end->query = q[t] + keys, end->values = v[t] + column, end->out = y[t] + column;
        end->decay = r ? 1 : decay[t][head], end->weight = weight[t][head];
      }
    }
    for (Int channel = 0; channel < head_dim; channel += 4) {
      Int channels = head_dim - channel, i = 0;
      for (Step* step = steps; step < end; step++) {
        step->written = step->weight * load_quad(step->values + channel, channels);
        UNROLL for (int j = 0; j < 4; j++) step->products[j] = 0;
      }
      float* tile = own + channel * size;
      for (; i + WIDE * LANES <= size; i += WIDE * LANES) scan_tile<WIDE>(steps, end, rank, tile, channels, i, LANES);
      for (; i + LANES <= size; i += LANES) scan_tile<1>(steps, end, rank, tile, channels, i, LANES);
      if (i < size) scan_tile<1>(steps, end, rank, tile, channels, i, size - i);
      for (Step* step = steps; step < end; step++) store(step->out + channel, sums(step->products), channels);
    }
  }

  // All of a token's ranks write before any reads.
  template <int VECTORS>
  INLINE void scan_tile(Step* token, Step* end, Int rank, float* tile, Int channels, Int first, Int n) const {
    Vec s[VECTORS][4];
    UNROLL for (int j = 0; j < 4; j++) {
      const float* from = tile + min(j, channels - 1) * size + first;
      UNROLL for (int i = 0; i < VECTORS; i++) {
        s[i][j] = load(from + i * LANES, n);
        __builtin_prefetch(from + i * LANES + AHEAD);
      }
    }
    for (; token < end; token += rank) {
      for (Step* step = token; step < token + rank; step++) {
        auto written = reinterpret_cast<const float*>(&step->written);
        UNROLL for (int i = 0; i < VECTORS; i++) {
          Vec key = load(step->key + first + i * LANES, n);
          UNROLL for (int j = 0; j < 4; j++) s[i][j] = step->decay * s[i][j] + written[j] * key;
        }
      }
      for (Step* step = token; step < token + rank; step++) {
        Vec query[VECTORS];
        UNROLL for (int i = 0; i < VECTORS; i++) query[i] = load(step->query + first + i * LANES, n);
        UNROLL for (int j = 0; j < 4; j++) {
          UNROLL for (int i = 0; i < VECTORS; i++) step->products[j] += s[i][j] * query[i];
        }
      }
    }
    UNROLL for (int j = 0; j < 4; j++) {
      UNROLL for (int i = 0; i < VECTORS; i++) {
        if (j < channels) store(tile + j * size + first + i * LANES, s[i][j], n);
      }
    }
  }
};
KERNEL(ssd_scan, SsdScan)
