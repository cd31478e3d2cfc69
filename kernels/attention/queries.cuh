// In training, a block holds one head of a tile of queries, and walks the keys and values that they see.
#pragma once
#include "attention/keys.cuh"
#include "attention/row.cuh"

struct Queries {
    Row row;
    int head, tile, first_seen[2];  // for the thread's two rows
    Left q[DEPTH];

    // A head's tiles run together, so that its keys stay in L2, and the longest walk starts first.
    Queries(Matrix<T> queries, Matrix<int> positions, int length, int capacity)
        : row(blockIdx.x / ceil_div(length, TILE) / HEADS, positions, length, capacity) {
        int tiles = ceil_div(length, TILE);
        head = blockIdx.x / tiles % HEADS, tile = tiles - 1 - blockIdx.x % tiles;
        UNROLL for (int r = 0; r < 2; r++) first_seen[r] = row.first_seen(tile * TILE + place(2 * r).row);
        UNROLL for (int n = 0; n < DEPTH; n++) q[n] = load_left(of(queries)[n]);
    }

    Head of(Matrix<T> x) const { return row.head(x, tile, head); }

    // `walk_keys` over all the tiles that any of its rows sees.
    template <class Use> int walk(Matrix<T> kv, Matrix<T> earlier, Use use) const {
        int first = (row.first_seen(tile * TILE) + row.room) / TILE - row.room / TILE;  // rounded down
        int seen_by_all = row.first_seen(tile * TILE + TILE - 1);
        auto head_of = [&](int key_tile, int key_head) { return row.head(kv, earlier, key_tile, key_head); };
        auto mask = [&](Tile& scores, int key_tile) {
            if (key_tile != tile && key_tile * TILE >= seen_by_all) return;
            each([&](Place at) {
                int key = key_tile * TILE + at.col;
                if (key < first_seen[at.which_row()] || key > tile * TILE + at.row) scores[at] = -infinity();
            });
        };
        return walk_keys(q, head / GROUP, first, tile - first + 1, head_of, mask, use);
    }
};
