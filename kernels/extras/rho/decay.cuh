// The decay w of rho. With BY_ROW, which is rwkv8, each row has its own, and a token's write comes after it.
// Otherwise each head has one, or none, and it follows the write.
#pragma once
#include "lib/common.cuh"

constexpr float EPSILON = 1e-6f;

// The sigmoid, rounded only once near 1, since a long memory multiplies its error by the length.
inline float row_decay(float raw) {
    float small = 1.f / (1.f + expf(fabsf(raw)));
    return raw > 0.f ? 1.f - small : small;
}

inline float row_decay_slope(float raw) { return sigmoid(raw) * sigmoid(-raw); }

template <bool BY_ROW> inline float decay_of(Vector<float> decay, int head, int row, int rows) {
    if (BY_ROW) return row < rows ? row_decay(decay[head * rows + row]) : 1.f;
    float w = decay ? decay[head] : 1.f;
    return w < 0.f ? 0.f : w > 1.f ? 1.f : w;
}
