// A stable counting sort of the choices by expert. A block takes one expert, and each of its warps a run of the choices.
#pragma once
#include "lib/common.cuh"

constexpr int WARPS = THREADS / 32, AHEAD = 8;  // loads in flight

// Calls visit(choice, whether it is of this block's expert) in all lanes together, in the order of the warp's run.
template <class Visit> inline void each_choice(Vector<int> chosen, int count, Visit visit) {
    int run = ceil_div(count, THREADS) * 32, start = warp_id() * run, end = smaller(start + run, count);
    NO_UNROLL for (int first = start; first < end; first += 32 * AHEAD) {
        int experts[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) experts[j] = first + 32 * j + lane_id() < end ? chosen[first + 32 * j + lane_id()] : -1;
        UNROLL for (int j = 0; j < AHEAD; j++)
            if (first + 32 * j < end) visit(first + 32 * j + lane_id(), experts[j] == blockIdx.x);
    }
}

inline int add_ints(int a, int b) { return a + b; }
