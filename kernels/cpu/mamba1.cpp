// Mamba-1's scan, a token at a time, so prefill and decoding have the same bits. A task takes one sequence's BLOCK
// channels. A tile of the state, four channels by one vector, stays in registers through a chunk of tokens.
#include "kernel.h"

struct Mamba1 {
  static constexpr Int BLOCK = 32, CHUNK = 64;
  using Chunk = float[CHUNK][BLOCK];

  Batch batch;
  Int channels, size;  // the state's two axes
  Floats x, raw_dt, b, c, dt_bias, a_log, skip;
  Floats checkpoints;  // the state before each chunk of each sequence, if a backward pass follows

  struct Part {
    Int sequence, left, width;
  };

  Part part_of(Int task) const {
    Int blocks = ceil_div(channels, BLOCK), left = task % blocks * BLOCK;
    return {task / blocks, left, min(BLOCK, channels - left)};
  }

  float* checkpoint(Part part, Int start) const {
    return checkpoints.at(part.sequence * ceil_div(batch.length, CHUNK) + start / CHUNK, part.left * size);
  }

  // dt, and dt x. Past the last channel, the second is 0.
  void prepare(Chunk& dt, Chunk& written, Part part, Int row, Int count) const {
    for (Int t = 0; t < count; t++) {
      EACH_VECTOR(i, n, part.width) {
        Vec step = softplus(load(raw_dt[row + t] + part.left + i, n) + load(dt_bias.data + part.left + i, n));
        store(dt[t] + i, step);
        store(written[t] + i, step * load(x[row + t] + part.left + i, n));
      }
    }
  }

  // Of a matrix shaped as the part's state. Channels past the last read as 0.
  INLINE void load_tile(Vec (&tile)[4], const float* from, Part part, Int channel, Int i) const {
    UNROLL for (int r = 0; r < 4; r++) {
      tile[r] = channel + r < part.width ? load(from + (channel + r) * size + i, size - i) : Vec(0);
    }
  }

  INLINE void store_tile(float* to, const Vec (&tile)[4], Part part, Int channel, Int i) const {
    UNROLL for (int r = 0; r < 4; r++) {
      if (channel + r < part.width) store(to + (channel + r) * size + i, tile[r], size - i);
    }
  }

  INLINE void load_rates(Vec (&rate)[4], Part part, Int channel, Int i) const {
    load_tile(rate, a_log[part.left], part, channel, i);
    UNROLL for (int r = 0; r < 4; r++) rate[r] = -exp(rate[r]);
  }

  static INLINE void add_quad(float* to, Quad values) { *reinterpret_cast<Quad*>(to) += values; }
};

struct Mamba1Scan : Mamba1 {
  Floats y;
  Carry state;

  void run(Int task) const {
    Part part = part_of(task);
    Int slot = batch.slot(part.sequence), tokens = batch.tokens(part.sequence);
    float* own = state.final[slot] + part.left * size;
    copy(own, state.initial.at(slot, part.left * size), part.width * size);
    for (Int start = 0; start < tokens; start += CHUNK) {
      if (checkpoints) copy(checkpoint(part, start), own, part.width * size);
      scan_chunk(own, part, start, min(CHUNK, tokens - start));
    }
    for (Int t = tokens; t < batch.length; t++) clear(y[part.sequence * batch.length + t] + part.left, part.width);
  }

  void scan_chunk(float* own, Part part, Int start, Int count) const {
    Int row = part.sequence * batch.length + start;
    const int* positions = batch.positions[part.sequence] + start;
    alignas(64) Chunk dt, written, read;
    prepare(dt, written, part, row, count);
    clear(read[0], count * BLOCK);
    for (Int channel = 0; channel < part.width; channel += 4) {
      EACH_VECTOR(i, n, size) {
        Vec s[4], rate[4], products[4];
        load_tile(s, own, part, channel, i);
        load_rates(rate, part, channel, i);
        for (Int t = 0; t < count; t++) {
          Vec key = load(b[row + t] + i, n), query = load(c[row + t] + i, n);
          UNROLL for (int r = 0; r < 4; r++) {
            Vec kept = positions[t] ? exp(dt[t][channel + r] * rate[r]) * s[r] : Vec(0);
            s[r] = kept + written[t][channel + r] * key;
            products[r] = s[r] * query;
          }
          add_quad(read[t] + channel, sums(products));
        }
        store_tile(own, s, part, channel, i);
      }
    }
    for (Int t = 0; t < count; t++) {
      EACH_VECTOR(i, n, part.width) {
        Int column = part.left + i;
        store(y[row + t] + column, load(read[t] + i) + load(x[row + t] + column, n) * load(skip.data + column, n), n);
      }
    }
  }
};
KERNEL(mamba1_scan, Mamba1Scan)

// A row of `d_keys` has each block's share of the gradients of b and c. `d_a_logs` and `d_skips` have a row for each
// sequence. All that it writes must start as zeros, but for `d_state.initial`.
struct Mamba1ScanBackward : Mamba1 {
  Floats dx, d_raw_dt, d_keys, d_a_logs, d_skips, dy;
  Carry d_state;

  void run(Int task) const {
    Part part = part_of(task);
    Int tokens = batch.tokens(part.sequence);
    float* d_own = d_state.initial[part.sequence] + part.left * size;
    copy(d_own, d_state.final.at(part.sequence, part.left * size), part.width * size);
    for (Int start = (ceil_div(tokens, CHUNK) - 1) * CHUNK; start >= 0; start -= CHUNK) {
      scan_chunk(d_own, part, start, min(CHUNK, tokens - start));
    }
  }

  void scan_chunk(float* d_own, Part part, Int start, Int count) const {
    Int row = part.sequence * batch.length + start;
    const int* positions = batch.positions[part.sequence] + start;
    float* d_a_log = d_a_logs[part.sequence] + part.left * size;
    alignas(64) Chunk dt, written, d_read = {}, d_dt = {}, d_written = {};
    prepare(dt, written, part, row, count);
    for (Int t = 0; t < count; t++) copy(d_read[t], dy[row + t] + part.left, part.width);

    EACH_VECTOR(i, n, size) {
      Vec db[CHUNK] = {}, dc[CHUNK] = {};
      for (Int channel = 0; channel < part.width; channel += 4) {
        // Walk the chunk forward again.
        Vec s[4], rate[4], decay[CHUNK][4], kept[CHUNK][4];
        load_tile(s, checkpoint(part, start), part, channel, i);
        load_rates(rate, part, channel, i);
        for (Int t = 0; t < count; t++) {
          Vec key = load(b[row + t] + i, n);
          UNROLL for (int r = 0; r < 4; r++) {
            decay[t][r] = positions[t] ? exp(dt[t][channel + r] * rate[r]) : Vec(0);
            kept[t][r] = positions[t] ? decay[t][r] * s[r] : Vec(0);
            s[r] = kept[t][r] + written[t][channel + r] * key;
            dc[t] += d_read[t][channel + r] * s[r];
          }
        }
        // Then backward.
        Vec ds[4], d_log[4], by_dt[4], by_written[4];
        load_tile(ds, d_own, part, channel, i);
        load_tile(d_log, d_a_log, part, channel, i);
        for (Int t = count - 1; t >= 0; t--) {
          Vec key = load(b[row + t] + i, n), query = load(c[row + t] + i, n);
          UNROLL for (int r = 0; r < 4; r++) {
            ds[r] += d_read[t][channel + r] * query;
            db[t] += written[t][channel + r] * ds[r];
            by_written[r] = ds[r] * key;
            by_dt[r] = ds[r] * kept[t][r] * rate[r];
            d_log[r] += by_dt[r] * dt[t][channel + r];
            ds[r] *= decay[t][r];
          }
          add_quad(d_dt[t] + channel, sums(by_dt));
          add_quad(d_written[t] + channel, sums(by_written));
        }
        store_tile(d_own, ds, part, channel, i);
        store_tile(d_a_log, d_log, part, channel, i);
      }
      for (Int t = 0; t < count; t++) {
        float* to = d_keys[row + t] + part.left / BLOCK * 2 * size + i;
        store(to, db[t], n);
        store(to + size, dc[t], n);
      }
    }

    for (Int t = 0; t < count; t++) {
      EACH_VECTOR(i, n, part.width) {
        Int column = part.left + i;
        Vec in = load(x[row + t] + column, n), d_in = load(d_written[t] + i), d = load(d_read[t] + i);
        Vec slope = sigmoid(load(raw_dt[row + t] + column, n) + load(dt_bias.data + column, n));
        store(dx[row + t] + column, d_in * load(dt[t] + i) + d * load(skip.data + column, n), n);
        store(d_raw_dt[row + t] + column, (load(d_dt[t] + i) + d_in * in) * slope, n);
        add_to(d_skips[part.sequence] + column, d * in, n);
      }
    }
  }
};
KERNEL(mamba1_scan_backward, Mamba1ScanBackward)
