// The copy engine on a batch of matrices. tests/support/emulator/lib/hopper_slots.cuh is this file's twin for the CPU.
#pragma once
#include "lib/hopper.cuh"

// One matrix of a tensor map with three axes, with the methods of a map with two.
struct SlotMap {
    const TensorMap& map;
    int slot;

    template <int BLOCKS> void load(void* shared, int row, int col, Barrier& landed) const {
        if constexpr (BLOCKS == 1)
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)), "l"(&map), "r"(col), "r"(row),
                         "r"(slot), "r"(shared_address(&landed)) : "memory");
        else
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)), "l"(&map),
                         "r"(col), "r"(row), "r"(slot), "r"(shared_address(&landed)), "h"(u16((1 << BLOCKS) - 1)) : "memory");
    }

    void store(const void* shared, int row, int col) const {
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                     "cp.async.bulk.commit_group;" ::"l"(&map), "r"(col), "r"(row), "r"(slot), "r"(shared_address(shared))
                     : "memory");
    }
};
