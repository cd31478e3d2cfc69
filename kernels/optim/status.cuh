// The optimizer's scalars, which stay on the device; mamba_rt/backends/interface/core.py describes them.
#pragma once
#include "lib/common.cuh"

struct Status {
    double updates, skipped, clean_run, gradient_norm, gradient_factor;
};
