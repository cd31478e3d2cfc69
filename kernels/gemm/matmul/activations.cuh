// The activation that the constant ACTIVATION names, and its slope, in f32 or f64.
#pragma once
#include "lib/common.cuh"
#include "lib/doubles.cuh"

enum { IDENTITY, RELU, GELU, SILU };

constexpr double ROOT_OF_HALF = 0.7071067811865476, PEAK_DENSITY = 0.3989422804014327;

inline double sigmoid(double z) { return 1 / (1 + exp(-z)); }
inline double bell(double z) { return exp(-z * z / 2); }
inline float bell(float z) { return fast_exp2(z * z * (-LOG2_E / 2)); }

// (1 + erf(z / sqrt 2)) / 2. In f32 it is formula 7.1.26 of Abramowitz and Stegun, which is off by at most 3e-7.
inline double normal_share(double z) { return erfc(-z * ROOT_OF_HALF) / 2; }
inline float normal_share(float z) {
    float t = fast_reciprocal(fmaf(fabsf(z), float(0.3275911 * ROOT_OF_HALF), 1.f));
    float series = fmaf(fmaf(1.061405429f / 2, t, -1.453152027f / 2), t, 1.421413741f / 2);
    float tail = fmaf(fmaf(series, t, -0.284496736f / 2), t, 0.254829592f / 2) * t * bell(z);
    return z < 0 ? tail : 1 - tail;
}

template <class Real> inline Real activate(Real z) {
    if constexpr (ACTIVATION == RELU) return z < 0 ? 0 : z;
    else if constexpr (ACTIVATION == GELU) return z * normal_share(z);
    else if constexpr (ACTIVATION == SILU) return z * sigmoid(z);
    else return z;
}

template <class Real> inline Real slope(Real z) {
    if constexpr (ACTIVATION == RELU) return z > 0;
    else if constexpr (ACTIVATION == GELU) return normal_share(z) + z * bell(z) * Real(PEAK_DENSITY);
    else if constexpr (ACTIVATION == SILU) return sigmoid(z) * (1 + z * (1 - sigmoid(z)));
    else return 1;
}
