// The CPU twin of kernels/lib/bytes.cuh.
#pragma once
#include "lib/ptx.cuh"

template <class Byte, bool BITS> inline int byte_product(u8 a, u8 b) { return BITS ? __popc(a & b) : Byte(a) * Byte(b); }
inline i32 saturated(i64 sum) { return sum == i32(sum) ? sum : sum < 0 ? -0x7fffffff - 1 : 0x7fffffff; }

template <class Byte, bool BITS> [[gnu::noinline]] void mma_bytes(i32* c, const u32* a, const u32* b) {
    u32 mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Parcel* all = exchange(mine, sizeof mine);
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) {
        i64 sum = c[i];
        for (int k = 0; k < 32; k++) {
            const char *left = all[lane / 4 * 4 + k % 16 / 4], *right = all[(lane % 4 * 2 + i % 2) * 4 + k % 16 / 4];
            sum += byte_product<Byte, BITS>(left[4 * (i / 2 + k / 16 * 2) + k % 4], right[4 * (4 + k / 16) + k % 4]);
        }
        c[i] = saturated(sum);
    }
}

template <class Fp8> inline float fp8_value(u32 bits) {
    if constexpr (is_same<Fp8, e5m2>) return unpack<f16>(bits << 8, 0);
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    float size = (bits & 127) == 127 ? __builtin_nanf("") : (exponent ? 8 + fraction << exponent - 1 : fraction) / 512.f;
    return bits & 128 ? -size : size;
}

template <class Fp8> [[gnu::noinline]] u32 nearest_fp8(float x) {
    if (x != x) return 0x7f;
    u32 bits = 0, largest = is_same<Fp8, e4m3> ? 0x7e : 0x7b;
    for (; bits < largest; bits++) {
        float middle = (fp8_value<Fp8>(bits) + fp8_value<Fp8>(bits + 1)) / 2;
        if (fabsf(x) < middle || (fabsf(x) == middle && bits % 2 == 0)) break;
    }
    return bits | __float_as_uint(x) >> 31 << 7;
}

template <class Fp8> inline u16 pack_fp8(float low, float high) { return nearest_fp8<Fp8>(low) | nearest_fp8<Fp8>(high) << 8; }
inline float unpack_e4m3(u16 pair, int byte) { return fp8_value<e4m3>(pair >> 8 * byte & 255); }
