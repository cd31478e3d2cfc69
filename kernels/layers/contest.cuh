// The argmax over a block of THREADS threads.
#pragma once
#include "lib/common.cuh"

// Quicker than block_reduce, for a `combine` whose order does not matter.
template <class V, class Combine> inline V quick_reduce(V value, Combine combine) {
    __shared__ V of_warp[THREADS / 32];
    value = warp_reduce(value, combine);
    __syncthreads();  // the previous call's readers are done
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    return warp_reduce<THREADS / 32>(of_warp[lane_id() % (THREADS / 32)], combine);
}

inline float highest(float value) {
    return quick_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

inline int lowest(int value) {
    return quick_reduce(value, [](int a, int b) { return smaller(a, b); });
}

// Finds the id with the highest score that any thread offers; the lowest such id on a tie.
struct Contest {
    float best = -infinity();
    int best_id = 0;

    void offer(int id, float score) {
        if (score > best) best = score, best_id = id;
    }

    int winner() const { return lowest(best == highest(best) ? best_id : 0x7fffffff); }
};
