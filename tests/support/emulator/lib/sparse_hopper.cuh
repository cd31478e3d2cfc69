// The CPU twin of kernels/lib/sparse_hopper.cuh.
#pragma once
#include "lib/hopper.cuh"

template <class Half, int REGISTERS> inline void wgmma_sparse(float (&c)[REGISTERS], u64 a, u32 places, u64 b) {
    machine::Operand kept = half_operand<Half>(a, true);
    kept.places = &places;
    machine::start_wgmma(c, 2 * REGISTERS, kept, half_operand<Half>(b, true));
}
