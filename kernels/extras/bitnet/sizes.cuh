// What a value counts for in its scale. Codes that are UNSIGNED leave out what is negative. NaN stays NaN.
#pragma once
#include "lib/common.cuh"

inline float size_of(float x) { return UNSIGNED && x < 0.f ? 0.f : fabsf(x); }

template <int THREADS> inline f64 exact_block_sum(f64 value) {
    return block_reduce<THREADS>(value, [](f64 a, f64 b) { return a + b; });
}
