// Causal softmax attention:  y = softmax(scale q k^T) v,  where GROUP query heads share each head of keys and values.
//
// A token's kv is its keys and then its values. Scores are kept in base 2. Constants: T, HEADS, KEY_HEADS, HEAD_DIM.
//
// Training, prefill and decoding give the same bits because they add in the same order: a running softmax over each span
// of 512 keys, a tile of 64 at a time, and then the spans merged from first to last. Decoding runs the spans in parallel.
#pragma once
#include "lib/common.cuh"

constexpr int GROUP = HEADS / KEY_HEADS, KEYS = KEY_HEADS * HEAD_DIM, KV_WIDTH = 2 * KEYS;
constexpr int PAGE = 64, SPAN_PAGES = 8;
constexpr float LOWEST = -1e30f;  // the peak of no scores at all; finite, so that two of them can be subtracted

// Merges two partial softmaxes, whose sums are each divided by 2^(their peak).
struct Merge {
    float peak, earlier_share, later_share;

    Merge(float earlier_peak, float later_peak)
        : peak(fmaxf(earlier_peak, later_peak)), earlier_share(fast_exp2(earlier_peak - peak)),
          later_share(fast_exp2(later_peak - peak)) {}

    float of(float earlier, float later) const { return fmaf(earlier, earlier_share, later * later_share); }
};

// One head's softmax over one span, which attention_step_spans hands to attention_step.
struct SpanSums {
    float peak, total, out[HEAD_DIM];
};

// Padding may see no key at all, and then its output is zero.
inline float inverse_total(float total) { return total == 0.f ? 0.f : fast_reciprocal(total); }

// How many tokens of a training state a row goes on from.
inline int remembered(const int* positions, int capacity) { return smaller(larger(positions[0], 0), capacity); }
