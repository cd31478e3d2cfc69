// The sparse tensor cores, for sm_80 and later. Of each four neighbours along K, a row of `a` has two values,
// and four bits of `places`: the first value's place in the lower two, and the second's, a later one, above.
//
// A warp has 16 rows of 32 columns. Lane 4 g + h, for h < 2, brings the places of columns 16 h to 16 h + 15:
// those of row g in the low half of its word, and those of row g + 8 in the high half. Other lanes' are ignored.
#pragma once
#include "lib/ptx.cuh"

// c (16 x 8) += a (16 x 32) b (32 x 8). The kept values lie as in mma_16x8x16, and b as two of its steps.
template <class Half> inline void mma_sparse(float* c, const u32* a, u32 places, const u32* b) {
#define MMA(type)                                                                                   \
    asm("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." type "." type ".f32 "         \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places))
    if constexpr (is_same<Half, bf16>) MMA("bf16");
    else MMA("f16");
#undef MMA
}
