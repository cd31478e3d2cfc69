// The CPU twin of kernels/lib/pairs.cuh.
#pragma once
#include "lib/ptx.cuh"

template <class Half> inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    auto half = [&](int i) { return fmaf(unpack<Half>(a, i), unpack<Half>(b, i), unpack<Half>(c, i)); };
    return pack<Half>(half(0), half(1));
}

inline u32 mask_and_flip(u32 word, u32 mask, u32 others) { return (word & mask) ^ others; }
