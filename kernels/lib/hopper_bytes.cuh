// wgmma on 8-bit values. Tiles are 64 rows of 128 bytes along K, which describe<true> takes in four steps.
// tests/support/emulator/lib/hopper_bytes.cuh is this file's twin for the CPU.
#pragma once
#include "lib/hopper.cuh"

template <int N> inline void pin(i32 (&c)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(c[i])::"memory");
}

#define WHOLE_4(i) "+r"(c[i]), "+r"(c[i + 1]), "+r"(c[i + 2]), "+r"(c[i + 3])
#define WHOLE_16(i) WHOLE_4(i), WHOLE_4(i + 4), WHOLE_4(i + 8), WHOLE_4(i + 12)
#define WHOLE_64(i) WHOLE_16(i), WHOLE_16(i + 16), WHOLE_16(i + 32), WHOLE_16(i + 48)
#define WGMMA_KIND(kind, operands, ...) asm volatile("wgmma.mma_async.sync.aligned." kind " " operands : __VA_ARGS__)
#define WGMMA_WHOLE(shape, ...)                                                                   \
    if constexpr (BITS) WGMMA_KIND(shape "k256.s32.b1.b1.and.popc", __VA_ARGS__);                 \
    else if constexpr (is_same<Byte, i8>) WGMMA_KIND(shape "k32.s32.s8.s8.satfinite", __VA_ARGS__); \
    else WGMMA_KIND(shape "k32.s32.u8.u8.satfinite", __VA_ARGS__)

// c (64 x 128 or 256) += a (64 x 32 bytes) b, saturating. With BITS it counts the bits that both have set.
template <class Byte, bool BITS, int REGISTERS> inline void wgmma_whole(i32 (&c)[REGISTERS], u64 a, u64 b) {
    static_assert(REGISTERS == 64 || REGISTERS == 128);
    if constexpr (REGISTERS == 64) {
        WGMMA_WHOLE("m64n128", "{" REGISTERS_0 ", " REGISTERS_1 "}, %64, %65, 1;", WHOLE_64(0) : "l"(a), "l"(b));
    } else {
        WGMMA_WHOLE("m64n256", "{" REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2 ", " REGISTERS_3 "}, %128, %129, 1;",
                    WHOLE_64(0), WHOLE_64(64) : "l"(a), "l"(b));
    }
}

// c (64 x 128) = a (64 x 32) b, plus c if ADD. These sums keep only about 14 bits.
template <class Fp8, bool ADD> inline void wgmma_fp8(float (&c)[64], u64 a, u64 b) {
#define OPERANDS \
    "{" REGISTERS_0 ", " REGISTERS_1 "}, %64, %65, %66, 1, 1;", OUT_32(0), OUT_32(32) : "l"(a), "l"(b), "n"(int(ADD))
#define EXPANDED(...) WGMMA_KIND(__VA_ARGS__)
    if constexpr (is_same<Fp8, e4m3>) EXPANDED("m64n128k32.f32.e4m3.e4m3", OPERANDS);
    else EXPANDED("m64n128k32.f32.e5m2.e5m2", OPERANDS);
#undef EXPANDED
#undef OPERANDS
}
