// The CPU twin of kernels/lib/sparse.cuh.
#pragma once
#include "lib/ptx.cuh"

template <class Half> inline void mma_sparse(float* c, const u32* a, u32 places, const u32* b) {
    machine::sparse_mma(c, a, places, b, is_same<Half, bf16>);
}
