// Causal softmax attention:  y = softmax(scale q k^T) v,  where GROUP query heads share each head of keys and values.
//
// A token's entry is its keys and then its values. A sequence's cache holds one entry for each position, in f32.
// Scores are kept in base 2. Constants: T, HEADS, KEY_HEADS, HEAD_DIM.
#pragma once
#include "lib/common.cuh"

constexpr int GROUP = HEADS / KEY_HEADS, KEYS = KEY_HEADS * HEAD_DIM, KV_WIDTH = 2 * KEYS;
constexpr float LOWEST = -1e30f;  // the peak of no scores at all; finite, so that two of them can be subtracted

// How many entries of the cache a row goes on from.
inline int remembered(const int* positions, int capacity) { return smaller(larger(positions[0], 0), capacity); }
