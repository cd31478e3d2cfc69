// What the tiled kernels share. A block is one warpgroup, and a head is DEPTH tiles wide.
#pragma once
#include "attention/attention.cuh"
#include "lib/tile.cuh"

constexpr int DEPTH = ceil_div(HEAD_DIM, TILE);
constexpr bool FAST = sizeof(T) == 2 && ALIGNED && HEAD_DIM % TILE == 0 && DEPTH <= 2;  // worth capping the registers for

// One head of a tile of tokens.
struct Head {
    T* data;
    i64 stride;
    int tokens;

    Window<T> operator[](int n) const { return {data + n * TILE, stride, tokens, HEAD_DIM % TILE ? HEAD_DIM - n * TILE : TILE}; }
};

inline void load_async(Shared (&to)[DEPTH], Head from) {
    UNROLL for (int n = 0; n < DEPTH; n++) load_async<WARPGROUP>(to[n], from[n]);
}

// Straight from global memory, with zeros beyond the edges.
inline Left load_left(Window<T> from) {
    if constexpr (ALIGNED && sizeof(T) == 2) {
        Left left;
        UNROLL for (int i = 0; i < 16; i++) {
            Place at = place(2 * i);
            left.words[i] = from.holds(at.row, at.col) ? *reinterpret_cast<u32*>(from.at(at.row, at.col)) : 0;
        }
        return left;
    } else {
        return make_left([&](Place at) { return from.holds(at.row, at.col) ? widen(*from.at(at.row, at.col)) : 0.f; });
    }
}
