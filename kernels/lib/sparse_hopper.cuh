// wgmma with a sparse left side. Each warp brings the places of its 16 rows as lib/sparse.cuh has them.
#pragma once
#include "lib/hopper.cuh"

// c (64 x 2 REGISTERS) += a (64 x 32) b, both described with K along their rows. `places` may not change until
// the product has been waited for.
template <class Half, int REGISTERS> inline void wgmma_sparse(float (&c)[REGISTERS], u64 a, u32 places, u64 b) {
#define SPARSE(shape, type, operands, ...)                                                                      \
    asm volatile("wgmma.mma_async.sp.sync.aligned." shape ".f32." type "." type " " operands ", 0, 1, 1, 1, 0, 0;" \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(places))
#define EITHER(shape, ...)                                                \
    if constexpr (is_same<Half, bf16>) SPARSE(shape, "bf16", __VA_ARGS__); \
    else SPARSE(shape, "f16", __VA_ARGS__)
    if constexpr (REGISTERS == 32) {
        EITHER("m64n64k32", "{" REGISTERS_0 "}, %32, %33, %34", OUT_32(0));
    } else if constexpr (REGISTERS == 64) {
        EITHER("m64n128k32", "{" REGISTERS_0 ", " REGISTERS_1 "}, %64, %65, %66", OUT_32(0), OUT_32(32));
    } else {
        EITHER("m64n256k32", "{" REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2 ", " REGISTERS_3 "}, %128, %129, %130",
               OUT_32(0), OUT_32(32), OUT_32(64), OUT_32(96));
    }
#undef EITHER
#undef SPARSE
}
