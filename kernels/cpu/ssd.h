// The recurrence under Mamba-2 and Mamba-3. For each head, with r counting up to the rank:
//
//     S = decay S + weight sum of v_r k_r^T          y_r = S q_r + skip v_r
//
// Forward it goes a token at a time, which on a CPU costs about what chunks of matrix products do, and gives prefill and
// decoding the same bits. A row of v is (heads, rank, head_dim), and one of k or q is (groups, rank, size).
#pragma once
#include "kernel.h"

struct Ssd {
  static constexpr Int STEPS = 64;  // tokens times the rank, in a chunk

  Batch batch;
  Int heads, head_dim, groups, size, rank;
  Floats v, k, q, decay, weight, skip;
  Floats checkpoints;  // the state before each chunk of each sequence, if a backward pass follows

  Int chunk() const { return STEPS / rank; }
  Int keys_of(Int head) const { return head / (heads / groups) * rank * size; }

  float* checkpoint(Int sequence, Int head, Int start) const {
    return checkpoints.at(sequence * ceil_div(batch.length, chunk()) + start / chunk(), head * head_dim * size);
  }
};
