// A row of a training batch. Needs QKV_STRIDE, and CARRIED, which says whether it may go on from earlier tokens.
//
// A row's tokens are numbered from 0, in tiles of 64. Those that it carries over stand just before them, at
// negative numbers, in the matrix `earlier`. So every query sees one unbroken run of keys, which ends with its own.
#pragma once
#include "attention/tiles.cuh"
#include "lib/rows.cuh"

using Qkv = Rows<T, QKV_STRIDE>;

// What the backward pass needs to know of a tile of queries.
struct alignas(16) SoftmaxStats {
    float log_total[TILE];  // of the softmax's denominator
    float mean[TILE];       // of the probabilities' gradients: dy . y
    int first_seen[TILE];
};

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
        if (!CARRIED || tile >= 0) return this->head(kv, tile, head);
        return {earlier[(sequence + 1) * room + tile * TILE] + head * HEAD_DIM, earlier.stride, TILE};
    }

    SoftmaxStats* stats(Vector<SoftmaxStats> all, int tile, int head) const {
        return all + ((sequence * HEADS + head) * ceil_div(length, TILE) + tile);
    }
};
