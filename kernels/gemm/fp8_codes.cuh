// The e4m3 codes and scales that gemm_fp8.cu multiplies. Codes are padded with zeros to whole blocks along K.
#pragma once
#include "lib/bytes.cuh"
#include "lib/common.cuh"

constexpr int FP8_BLOCK = 128;

// A power of two that brings the largest magnitude into [128, 256).
struct Scale {
    u32 exponent;

    explicit Scale(float largest) : exponent(larger(__float_as_uint(largest) >> 23, 8) - 7) {}

    float value() const { return __uint_as_float(exponent << 23); }
    float inverse() const { return __uint_as_float(254 - exponent << 23); }
};

// Of a block whose values lie in neighbouring lanes, eight to each. `largest` is this lane's.
inline Scale scale_of_lanes(float largest) {
    return Scale(warp_reduce<FP8_BLOCK / 8>(largest, [](float a, float b) { return fmaxf(a, b); }));
}

struct alignas(8) Codes {
    u32 words[2];
};

template <class At> inline Codes encode(Scale scale, At at) {
    auto pair = [&](int i) { return u32(pack_fp8<e4m3>(at(i) * scale.inverse(), at(i + 1) * scale.inverse())); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// T holds these exactly.
inline Packed<T, 8> decode(Codes codes, float scale) {
    float values[8];
    UNROLL for (int i = 0; i < 8; i++) values[i] = unpack_e4m3(codes.words[i / 4] >> i / 2 % 2 * 16, i % 2) * scale;
    Packed<T, 8> packed;
    packed.set(values);
    return packed;
}
