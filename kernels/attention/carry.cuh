// In training, keys and values may be carried from pass to pass in a dense f32 state, which has a gradient.
// These kernels move them between that state and the tiled kernels. A warp takes one token, VEC values to a lane.
#pragma once
#include "attention/attention.cuh"
#include "lib/positions.cuh"

constexpr int THREADS = 256;

struct Token {
    i64 sequence;
    int index;

    explicit Token(int count) : sequence(global_thread() / 32 / count), index(global_thread() / 32 % count) {}

    float* in(Matrix<float> cache) const { return cache[sequence] + i64(index) * KV_WIDTH; }

    // The token that writes this place, which is one of the row's last document, or -1.
    int writer(const int* positions, int length) const {
        int end = unpadded(positions, length);
        int back = end > 0 ? positions[end - 1] - index : -1;
        return back >= 0 && back < end ? end - 1 - back : -1;
    }
};

// to = a + b, where a term that is null counts as zero.
template <class E, class A, class B = float> inline void set_kv(E* to, const A* a, const B* b = nullptr) {
    _Pragma("unroll 4") for (int col = lane_id() * VEC; col < KV_WIDTH; col += 32 * VEC) {
        auto first = load<VEC>(a + col, a != nullptr);
        auto second = load<VEC>(b + col, b != nullptr);
        float sum[VEC];
        UNROLL for (int i = 0; i < VEC; i++) sum[i] = first[i] + second[i];
        store(to + col, sum);
    }
}
