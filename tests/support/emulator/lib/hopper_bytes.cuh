// The CPU twin of kernels/lib/hopper_bytes.cuh. Its sums of fp8 keep all of f32.
#pragma once
#include "lib/bytes.cuh"
#include "lib/hopper.cuh"

template <int N> inline void pin(i32 (&)[N]) {}

// Bits go one plane of the bytes at a time.
template <class Byte, bool BITS, int PLANE = 0, int REGISTERS> inline void wgmma_whole(i32 (&c)[REGISTERS], u64 a, u64 b) {
    auto value = [](u32 bits) { return BITS ? float(bits >> PLANE & 1) : float(Byte(bits)); };
    machine::start_wgmma(c, 2 * REGISTERS, {value, 1, a}, {value, 1, b}, true);
    if constexpr (BITS && PLANE < 7) wgmma_whole<Byte, BITS, PLANE + 1>(c, a, b);
}

template <class Fp8, bool ADD> inline void wgmma_fp8(float (&c)[64], u64 a, u64 b) {
    machine::start_wgmma(c, 128, {fp8_value<Fp8>, 1, a}, {fp8_value<Fp8>, 1, b}, false, ADD);
}
