// The backward pass of ssd.h, as matrix products over a chunk's steps. A step is one rank of one token. With S the state
// before the chunk, and mask[i][j] the decay from step j to step i:
//
//     y = (mask * q k^T) (weight v) + from_start q S^T          the next S = from_start[last] S + (to_end weight v)^T k
#include "matmul.h"
#include "ssd.h"

// A task takes one head of one sequence. Rows of dk and dq are (heads, rank, size). The other gradients but dv have a
// column for each head, and must start as zeros.
struct SsdScanBackward : Ssd {
  Floats dv, dk, dq, d_log_decay, d_weight, d_skip, dy;
  Carry d_state;

  void run(Int task) const {
    Int sequence = task / heads, head = task % heads, tokens = batch.tokens(sequence), first = head * head_dim * size;
    for (Int row = sequence * batch.length; row < (sequence + 1) * batch.length; row++) {
      clear(dv[row] + head * rank * head_dim, rank * head_dim);
      clear(dk[row] + head * rank * size, rank * size);
      clear(dq[row] + head * rank * size, rank * size);
    }
    Floats ds = {d_state.initial[sequence] + first, size};
    copy(ds.data, d_state.final.at(sequence, first), head_dim * size);
    for (Int start = (ceil_div(tokens, chunk()) - 1) * chunk(); start >= 0; start -= chunk()) {
      Chunk own(*this, sequence, head, start, min(chunk(), tokens - start));
      if (d_state.final || start + chunk() < tokens) own.through_next_state(ds);
      own.through_earlier_state(ds, {checkpoint(sequence, head, start), size});
      own.through_mask();
      finish(own, sequence * batch.length + start, head);
    }
  }

  struct Chunk {
    alignas(Vec) float mask[STEPS][STEPS];
    float *v[STEPS], *k[STEPS], *q[STEPS], *dy[STEPS], *dk[STEPS], *dq[STEPS], *d_written[STEPS];
    float weight[STEPS] = {}, from_start[STEPS];
    float d_log_decay[STEPS] = {};  // only a token's first step counts
    Int steps, head_dim, size;

    Chunk(const SsdScanBackward& scan, Int sequence, Int head, Int start, Int tokens)
        : steps(tokens * scan.rank), head_dim(scan.head_dim), size(scan.size) {
      for (Int t = start, i = 0; t < start + tokens; t++) {
        Int row = sequence * scan.batch.length + t, seen = i + scan.rank;
        for (Int r = 0; r < scan.rank; r++, i++) {
          Int own = head * scan.rank + r, keys = scan.keys_of(head) + r * size;
          k[i] = scan.k[row] + keys, q[i] = scan.q[row] + keys;
          dk[i] = scan.dk[row] + own * size, dq[i] = scan.dq[row] + own * size;
          v[i] = scan.v[row] + own * head_dim, dy[i] = scan.dy[row] + own * head_dim;
          d_written[i] = scan.dv[row] + own * head_dim;
          weight[i] = scan.weight[row][head];

          float decay = r ? 1 : scan.batch.positions[sequence][t] ? scan.decay[row][head] : 0;
          from_start[i] = i ? decay * from_start[i - 1] : decay;
          EACH_VECTOR(j, n, STEPS) {
            Vec earlier = i ? decay * load(mask[i - 1] + j) : Vec(0);
            Vector<int> step = lane_numbers() + int(j);
            store(mask[i] + j, step >= int(i) && step < int(seen) ? Vec(1) : earlier);
          }
        }
      }
    }

    // Comes first, while dk is zeros.
    void through_next_state(Floats ds) {
      const float* to_end = mask[steps - 1];
      float kept[STEPS], total = 0;
      for (Int i = 0; i < steps; i++) kept[i] = to_end[i] * weight[i];
      matmul(steps, head_dim, size, numbers(k), vectors_transposed(ds), added_to(d_written, to_end));
      matmul(steps, size, head_dim, numbers(v), vectors(ds), added_to(dk, kept));
      for (Int i = 0; i < steps; i++) {
        d_log_decay[i] += total;
        total += dot(k[i], dk[i], size);
      }
    }

    // Comes while dq is zeros, and turns `ds` into the gradient of `s`. A chunk that starts a document does not read `s`.
    void through_earlier_state(Floats ds, Floats s) {
      if (!from_start[0]) return clear(ds.data, head_dim * size);
      matmul(steps, size, head_dim, numbers(dy), vectors(s), added_to(dq, from_start));
      EACH_VECTOR(i, n, head_dim * size) store(ds.data + i, from_start[steps - 1] * load(ds.data + i, n), n);
      float total = dot(ds.data, s.data, head_dim * size);
      for (Int i = steps - 1; i >= 0; i--) {
        total += dot(q[i], dq[i], size);
        d_log_decay[i] += total;
      }
      auto decayed_q = [&](Int i, Int column, Int n) { return from_start[i] * load(q[i] + column, n); };
      matmul(head_dim, size, steps, numbers_transposed(dy), decayed_q, added_to(ds));
    }

    void through_mask() {
      alignas(Vec) float scores[STEPS][STEPS] = {}, d_scores[STEPS][STEPS] = {};
      matmul(steps, steps, size, numbers(q), vectors_transposed(k), added_to(scores));
      matmul(steps, steps, head_dim, numbers(dy), vectors_transposed(v), added_to(d_scores));

      // A step's decay lies between each step before it and each step from it on.
      float from_here_on[STEPS] = {};
      for (Int i = steps - 1; i >= 0; i--) {
        Vec between = 0;
        EACH_VECTOR(j, n, STEPS) {
          Vec decays = load(mask[i] + j), score = load(scores[i] + j);
          Vec d_score = decays * load(weight + j) * load(d_scores[i] + j);
          store(scores[i] + j, decays * score);
          store(d_scores[i] + j, d_score);
          add_to(from_here_on + j, score * d_score);
          between += lane_numbers() + int(j) < int(i) ? load(from_here_on + j) : Vec(0);
        }
        d_log_decay[i] += sum(between);
      }
      matmul(steps, head_dim, steps, numbers_transposed(scores), vectors(dy), added_to(d_written));
      matmul(steps, size, steps, numbers(d_scores), vectors(k), added_to(dq));
      matmul(steps, size, steps, numbers_transposed(d_scores), vectors(q), added_to(dk));
    }
  };

  // Turns `d_written`, the gradient of weight v, into dv.
  void finish(const Chunk& own, Int first_row, Int head) const {
    for (Int i = 0; i < own.steps; i++) {
      Int row = first_row + i / rank;
      if (i % rank == 0) d_log_decay[row][head] = own.d_log_decay[i];
      d_weight[row][head] += dot(own.d_written[i], own.v[i], head_dim);
      if (skip) d_skip[row][head] += dot(own.dy[i], own.v[i], head_dim);
      EACH_VECTOR(j, n, head_dim) {
        Vec d = own.weight[i] * load(own.d_written[i] + j, n);
        store(own.d_written[i] + j, skip ? d + skip.data[head] * load(own.dy[i] + j, n) : d, n);
      }
    }
  }
};
KERNEL(ssd_scan_backward, SsdScanBackward)
