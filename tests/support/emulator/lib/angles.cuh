// The CPU twin of kernels/lib/angles.cuh.
#pragma once

inline float angle_of(float re, float im) { return __builtin_atan2f(im, re); }
