// The CPU twin of kernels/lib/doubles.cuh.
#pragma once
#include "lib/ptx.cuh"

extern "C" double fma(double, double, double), exp(double), erfc(double);

inline float fused(float a, float b, float c) { return fmaf(a, b, c); }
inline double fused(double a, double b, double c) { return fma(a, b, c); }
