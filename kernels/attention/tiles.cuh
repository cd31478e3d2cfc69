// What the tiled kernels share. A block is one warpgroup, and a head is DEPTH tiles wide.
//
// A row's tokens are numbered from 0, in tiles of 64. In training, those that it carries over stand just before them, at
// negative numbers, in the matrix `earlier`. So every query sees one unbroken run of keys, which ends with its own.
#pragma once
#include "attention/attention.cuh"
#include "lib/tile.cuh"

constexpr int DEPTH = ceil_div(HEAD_DIM, TILE);
constexpr bool FAST = sizeof(T) == 2 && ALIGNED && HEAD_DIM % TILE == 0 && DEPTH <= 2;  // worth capping the registers for

// What the backward pass needs to know of a tile of queries.
struct alignas(16) SoftmaxStats {
    float log_total[TILE];  // of the softmax's denominator
    float mean[TILE];       // of the probabilities' gradients: dy . y
    int first_seen[TILE];
};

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

struct Row {
    i64 sequence;
    const int* positions;
    int length, room, past;  // `earlier` has `room` rows for each sequence, and the last `past` are in use

    Row(int sequence, Matrix<int> all_positions, int length, int capacity)
        : sequence(sequence), positions(all_positions[sequence]), length(length), room(ceil_div(capacity, TILE) * TILE),
          past(remembered(positions, capacity)) {}

    // It never falls as t grows. Padding, and what lies beyond the row, sees only itself.
    int first_seen(int t) const { return t < length ? larger(t - larger(positions[t], 0), -past) : t; }

    Head head(Matrix<T> x, int tile, int head) const {
        return {x[sequence * length + tile * TILE] + head * HEAD_DIM, x.stride, length - tile * TILE};
    }

    // Values count as the heads after the keys.
    Head head(Matrix<T> kv, Matrix<T> earlier, int tile, int head) const {
        if (tile >= 0) return this->head(kv, tile, head);
        return {earlier[(sequence + 1) * room + tile * TILE] + head * HEAD_DIM, earlier.stride, TILE};
    }

    SoftmaxStats* stats(Vector<SoftmaxStats> all, int tile, int head) const {
        return all + ((sequence * HEADS + head) * ceil_div(length, TILE) + tile);
    }
};
