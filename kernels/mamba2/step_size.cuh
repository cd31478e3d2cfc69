// Mamba-2's step size dt, which is both the weight of a token's input and the scale of its decay.
#pragma once
#include "lib/common.cuh"

inline float step_size(float biased, float dt_min, float dt_max) { return fminf(fmaxf(softplus(biased), dt_min), dt_max); }
