// For kernels that also work in f64. tests/support/emulator/lib/doubles.cuh is this file's twin for the CPU.
#pragma once
#include "lib/ptx.cuh"

inline float fused(float a, float b, float c) { return fmaf(a, b, c); }
inline double fused(double a, double b, double c) { return fma(a, b, c); }
