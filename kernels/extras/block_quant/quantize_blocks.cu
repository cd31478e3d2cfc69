// Codes of BITS bits, and a scale for each block of 32 values; mamba_rt/backends/interface/extras/block_codes.py has the rules.
// A thread takes 8 values, which make BITS bytes, and four neighbouring lanes share a block.
#include "lib/common.cuh"

constexpr int BLOCK = 32;

struct alignas(BITS) Bytes {
    u8 items[BITS];
};

inline u8 stored(float x, float scale) {
    if constexpr (BITS == 1) return x >= 0.f;
    if constexpr (BITS == 2) return 1 + (x >= scale) - (x <= -scale);
    float steps = fabsf(x) / scale, whole = floorf(steps);
    int code = int(whole) + (steps - whole >= 0.5f);
    return x < 0.f ? -code : code;
}

extern "C" __global__ void __launch_bounds__(256) quantize_blocks(Vector<u8> codes, Vector<float> scales, Vector<T> x, int count) {
    i64 first = global_thread() * 8, block = first / BLOCK, left = count - first;
    wait_for_inputs();

    float values[8];
    auto whole = load<8>(x + first, ALIGNED && left >= 8);
    UNROLL for (int i = 0; i < 8; i++) values[i] = ALIGNED && left >= 8 ? whole[i] : load<1>(x + (first + i), i < left)[0];

    // Sizes order as their bits do, and so NaN is the largest.
    int peak = 0;
    UNROLL for (int i = 0; i < 8; i++) peak = larger(peak, __float_as_uint(values[i]) & 0x7fffffff);
    peak = warp_reduce<4>(peak, larger);
    bool finite = peak < 0x7f800000;

    float measure = __uint_as_float(peak) / 127.f;
    if constexpr (BITS < 8) {
        auto pair = [&](int i) { return f64(fabsf(values[i])) + f64(fabsf(values[i + 1])); };
        f64 sum = (pair(0) + pair(2)) + (pair(4) + pair(6));
        UNROLL for (int gap = 1; gap <= 2; gap++) sum += shuffle_xor(sum, gap);
        measure = float(sum / smaller(BLOCK, count - block * BLOCK));
    }
    if (left <= 0) return;

    float scale = fmaxf(measure, 1e-8f);
    if (first % BLOCK == 0) scales[block] = finite ? scale : __uint_as_float(0x7fc00000);
    Bytes bytes = {};
    UNROLL for (int i = 0; i < 8; i++)
        if (i < left) bytes.items[i * BITS / 8] |= stored(finite ? values[i] : 0.f, scale) << i * BITS % 8;
    u8* to = codes + global_thread() * BITS;
    if (left >= 8) {
        *reinterpret_cast<Bytes*>(to) = bytes;
    } else {
        UNROLL for (int i = 0; i < BITS; i++)
            if (8 * i < left * BITS) to[i] = bytes.items[i];
    }
}

LAUNCH(256, 0)
