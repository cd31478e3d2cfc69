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

// Rows of dk and dq are (heads, rank, size), and the other gradients but dv have a column for each head. All must start
// as zeros. A tile of the state, four channels by one vector, stays in registers through a chunk.
struct SsdScanBackward : Ssd {
  static constexpr Int BLOCK = 64;  // channels

  Floats dv, dk, dq, d_log_decay, d_weight, d_skip, dy;
  Carry d_state;

  // A chunk's values side by side, which the L1 cache holds better than rows that lie far apart.
  struct Staged {
    Quad written[BLOCK / 4][STEPS], d_read[BLOCK / 4][STEPS], d_written[BLOCK / 4][STEPS];
    Vec k[STEPS], q[STEPS], dk[STEPS], dq[STEPS], d_log_decay[STEPS];
    float decay[STEPS];
  };

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, tokens = batch.tokens(sequence);
    float* d_own = d_state.initial[sequence] + head * head_dim * size;
    copy(d_own, d_state.final.at(sequence, head * head_dim * size), head_dim * size);
    for (Int start = (ceil_div(tokens, chunk()) - 1) * chunk(); start >= 0; start -= chunk()) {
      for (Int left = 0; left < head_dim; left += BLOCK) {
        scan_block(d_own, sequence, head, start, min(chunk(), tokens - start), left);
      }
    }
  }

  void scan_block(float* d_own, Int sequence, Int head, Int start, Int count, Int left) const {
    Int row = sequence * batch.length + start, width = min(BLOCK, head_dim - left), quads = ceil_div(width, 4);
    auto each_step = [&](auto use) {
      for (Int t = 0; t < count; t++) {
        for (Int r = 0; r < rank; r++) use(t * rank + r, row + t, r, (head * rank + r) * head_dim + left);
      }
    };

    Staged staged;
    for (Int t = 0; t < count; t++) {
      staged.decay[t] = batch.positions[sequence][start + t] ? decay[row + t][head] : 0;
      staged.d_log_decay[t] = 0;
    }
    each_step([&](Int step, Int row, Int, Int column) {
      for (Int quad = 0; quad < quads; quad++) {
        staged.written[quad][step] = weight[row][head] * load_quad(v[row] + column + 4 * quad, width - 4 * quad);
        staged.d_read[quad][step] = load_quad(dy[row] + column + 4 * quad, width - 4 * quad);
        staged.d_written[quad][step] = 0;
      }
    });

    EACH_VECTOR(i, n, size) {
      each_step([&](Int step, Int row, Int r, Int) {
        staged.k[step] = load(k[row] + keys_of(head) + r * size + i, n);
        staged.q[step] = load(q[row] + keys_of(head) + r * size + i, n);
        staged.dk[step] = staged.dq[step] = 0;
      });
      for (Int quad = 0; quad < quads; quad++) {
        Int offset = (left + 4 * quad) * size + i, channels = width - 4 * quad;
        const float* before = checkpoint(sequence, head, start) + offset;
        if (rank == 1) scan_tile(staged, d_own + offset, before, quad, channels, n, count, 1);
        else scan_tile(staged, d_own + offset, before, quad, channels, n, count, rank);
      }
      each_step([&](Int step, Int row, Int r, Int) {
        add_to(dk[row] + (head * rank + r) * size + i, staged.dk[step], n);
        add_to(dq[row] + (head * rank + r) * size + i, staged.dq[step], n);
      });
    }

    for (Int t = 0; t < count; t++) d_log_decay[row + t][head] += sum(staged.d_log_decay[t]);
    each_step([&](Int step, Int row, Int, Int column) {
      Quad by_weight = 0;
      for (Int quad = 0; quad < quads; quad++) {
        Quad d_written = staged.d_written[quad][step], d = weight[row][head] * d_written;
        if (skip) d += skip.data[head] * staged.d_read[quad][step];
        store(dv[row] + column + 4 * quad, d, width - 4 * quad);
        by_weight += d_written * load_quad(v[row] + column + 4 * quad, width - 4 * quad);
      }
      d_weight[row][head] += (by_weight.x + by_weight.y) + (by_weight.z + by_weight.w);
      if (skip) d_skip[row][head] += dot(dy[row] + column, v[row] + column, width);
    });
  }

  INLINE void scan_tile(
      Staged& staged, float* d_own, const float* before, Int quad, Int channels, Int n, Int count, Int rank) const {
    auto written = reinterpret_cast<const float(*)[4]>(staged.written[quad]);
    auto d_read = reinterpret_cast<const float(*)[4]>(staged.d_read[quad]);

    // Walk the chunk forward again.
    Vec s[4], kept[STEPS][4];
    UNROLL for (int j = 0; j < 4; j++) s[j] = j < channels ? load(before + j * size, n) : Vec(0);
    for (Int t = 0; t < count; t++) {
      UNROLL for (int j = 0; j < 4; j++) kept[t][j] = s[j] *= staged.decay[t];
      for (Int step = t * rank; step < (t + 1) * rank; step++) {
        UNROLL for (int j = 0; j < 4; j++) s[j] += written[step][j] * staged.k[step];
      }
      for (Int step = t * rank; step < (t + 1) * rank; step++) {
        UNROLL for (int j = 0; j < 4; j++) staged.dq[step] += d_read[step][j] * s[j];
      }
    }

    // Then backward.
    Vec ds[4], products[4];
    UNROLL for (int j = 0; j < 4; j++) ds[j] = j < channels ? load(d_own + j * size, n) : Vec(0);
    for (Int t = count - 1; t >= 0; t--) {
      for (Int step = t * rank; step < (t + 1) * rank; step++) {
        UNROLL for (int j = 0; j < 4; j++) ds[j] += d_read[step][j] * staged.q[step];
      }
      for (Int step = t * rank; step < (t + 1) * rank; step++) {
        UNROLL for (int j = 0; j < 4; j++) {
          staged.dk[step] += written[step][j] * ds[j];
          products[j] = ds[j] * staged.k[step];
        }
        staged.d_written[quad][step] += sums(products);
      }
      UNROLL for (int j = 0; j < 4; j++) {
        staged.d_log_decay[t] += ds[j] * kept[t][j];
        ds[j] *= staged.decay[t];
      }
    }
    UNROLL for (int j = 0; j < 4; j++) {
      if (j < channels) store(d_own + j * size, ds[j], n);
    }
  }
};
KERNEL(ssd_scan_backward, SsdScanBackward)
