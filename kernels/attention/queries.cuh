// A block that holds one head of a tile of queries, and walks the keys and values that they see.
#pragma once
#include "attention/tiles.cuh"

struct Stage {
    Shared keys[DEPTH], values[DEPTH];
};

constexpr int STAGES = smaller(2, SHARED_LIMIT / sizeof(Stage));

struct SharedStorage {
    Stage stages[STAGES];
};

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

    // Calls use(q k^T, stage) for each tile of keys, in order. A key that is not seen scores minus infinity.
    template <class Use> void walk(Matrix<T> kv, Matrix<T> earlier, Use use) const {
        SharedStorage& memory = shared_memory<SharedStorage>();
        int first = (row.first_seen(tile * TILE) + row.room) / TILE - row.room / TILE;  // rounded down
        int seen_by_all = row.first_seen(tile * TILE + TILE - 1);
        pipeline<STAGES>(
            tile - first + 1,
            [&](int i, int s) {
                load_async(memory.stages[s].keys, row.head(kv, earlier, first + i, head / GROUP));
                load_async(memory.stages[s].values, row.head(kv, earlier, first + i, KEY_HEADS + head / GROUP));
            },
            [&](int i, int s) {
                Tile scores = {};
                UNROLL for (int n = 0; n < DEPTH; n++) add_abt(scores, q[n], memory.stages[s].keys[n]);
                int start = (first + i) * TILE;
                if (first + i == tile || start < seen_by_all) {
                    each([&](Place at) {
                        int key = start + at.col;
                        if (key < first_seen[at.which_row()] || key > tile * TILE + at.row) scores[at] = -infinity();
                    });
                }
                use(scores, memory.stages[s]);
            });
    }
};
