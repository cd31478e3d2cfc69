// x = code * scale, from what quantize_blocks stored. A thread makes four neighbouring values.
#include "lib/common.cuh"

inline int code_at(Vector<u8> codes, i64 i) {
    if constexpr (BITS == 8) return i8(codes[i]);
    int stored = codes[i * BITS / 8] >> i * BITS % 8 & (1 << BITS) - 1;
    return BITS == 2 ? stored - 1 : 2 * stored - 1;
}

extern "C" __global__ void __launch_bounds__(256)
dequantize_blocks(Vector<float> x, Vector<u8> codes, Vector<float> scales, int count) {
    i64 first = global_thread() * 4;
    wait_for_inputs();
    if (first >= count) return;

    float scale = scales[first / 32];
    if (first + 4 <= count) {
        float values[4];
        UNROLL for (int i = 0; i < 4; i++) values[i] = code_at(codes, first + i) * scale;
        store(x + first, values);
    } else {
        for (i64 i = first; i < count; i++) x[i] = code_at(codes, i) * scale;
    }
}

LAUNCH(256, 0)
