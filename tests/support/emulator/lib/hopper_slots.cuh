// The CPU twin of kernels/lib/hopper_slots.cuh.
#pragma once
#include "lib/hopper.cuh"

struct SlotMap {
    const TensorMap& map;
    int slot;

    template <int BLOCKS> void load(void* shared, int row, int col, Barrier& landed) const {
        int at[] = {col, row, slot};
        start_load(map, shared, at, 3, &landed, BLOCKS == 1 ? 0 : (1 << BLOCKS) - 1);
    }

    void store(const void* shared, int row, int col) const {
        int at[] = {col, row, slot};
        start_store(map, shared, at, 3), machine::commit_stores();
    }
};
