// Instructions for 8-bit values. tests/support/emulator/lib/bytes.cuh is this file's twin for the CPU.
#pragma once
#include "lib/ptx.cuh"

// c (16 x 8) += a (16 x 32 bytes) b, across a warp, saturating. With BITS it counts the bits that both have set.
// A lane's words hold the same bytes as in mma_16x8x16.
template <class Byte, bool BITS> inline void mma_bytes(i32* c, const u32* a, const u32* b) {
#define MMA(kind)                                                                                     \
    asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                              \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (BITS) MMA("m16n8k256.row.col.s32.b1.b1.s32.and.popc");
    else if constexpr (is_same<Byte, i8>) MMA("m16n8k32.row.col.satfinite.s32.s8.s8.s32");
    else MMA("m16n8k32.row.col.satfinite.s32.u8.u8.s32");
#undef MMA
}

// One byte of a pair of e4m3 codes. From sm_89 on.
inline float unpack_e4m3(u16 pair, int byte) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return unpack<f16>(halves, byte);
}

// Two floats rounded to fp8, `low` in the low byte. What is too large becomes the largest. From sm_89 on.
template <class Fp8> inline u16 pack_fp8(float low, float high) {
    u16 pair;
    if constexpr (is_same<Fp8, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
