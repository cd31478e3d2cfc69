// RMSNorm of one vector. Outputs may lie where the inputs do.
#pragma once
#include "kernel.h"

inline float inverse_rms(const float* x, Int width, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, width) / width + eps);
}

inline void rms_norm(float* out, const float* x, const float* weight, Int width, float eps) {
  float scale = inverse_rms(x, width, eps);
  EACH_VECTOR(i, n, width) store(out + i, load(x + i, n) * scale * load(weight + i, n), n);
}

// Adds to `d_weight`.
inline void rms_norm_backward(
    float* dx, float* d_weight, const float* d_out, const float* x, const float* weight, Int width, float eps) {
  float scale = inverse_rms(x, width, eps);
  Vec along = 0;
  EACH_VECTOR(i, n, width) {
    Vec product = load(d_out + i, n) * (load(x + i, n) * scale);
    add_to(d_weight + i, product, n);
    along += product * load(weight + i, n);
  }
  float mean = sum(along) / width;
  EACH_VECTOR(i, n, width) {
    store(dx + i, (load(d_out + i, n) * load(weight + i, n) - load(x + i, n) * scale * mean) * scale, n);
  }
}
