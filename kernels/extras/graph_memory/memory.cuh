// What the memories' kernels share; mamba_rt/backends/interface/extras/memories.py has the maths. A slot is a row of the state, and holds
// a LATENT x WIDTH matrix for each head.
//
// A table of edges holds offsets and then ends: the edges from i end at table[j], for table[i] <= j < table[i + 1].
#pragma once
#include "lib/common.cuh"

constexpr int ROW_GROUPS = ceil_div(LATENT, ROWS);

// Where a row of a head's matrix starts in a slot.
inline int slot_row(int head, int l) { return (head * LATENT + l) * WIDTH; }

struct Weights {
    Matrix<T> given;  // or absent
    int first_hub;
    float even;

    Weights(Matrix<T> given, int slots, int hubs) : given(given), first_hub(slots - hubs), even(1.f / larger(hubs, 1)) {}

    // Of the edge between a cell, counted through the batch, and a slot.
    float operator()(i64 cell, int slot) const {
        return slot < first_hub ? 1.f : given ? widen(given[cell][slot - first_hub]) : even;
    }
};
