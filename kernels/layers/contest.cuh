// The argmax over a block of THREADS threads.
#pragma once
#include "lib/common.cuh"

// Finds the id with the highest score that any thread offers; the lowest such id on a tie.
struct Contest {
    float best = -infinity();
    int best_id = 0;

    void offer(int id, float score) {
        if (score > best) best = score, best_id = id;
    }

    int winner() const {
        int id = best == block_max<THREADS>(best) ? best_id : 0x7fffffff;
        return block_reduce<THREADS>(id, [](int a, int b) { return smaller(a, b); });
    }
};
