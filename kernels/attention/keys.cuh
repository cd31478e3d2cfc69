// A block's walk over tiles of keys and values, with one head of a tile of queries in registers.
#pragma once
#include "attention/tiles.cuh"

struct Stage {
    Shared keys[DEPTH], values[DEPTH];
};

constexpr int STAGES = smaller(2, SHARED_LIMIT / sizeof(Stage));

struct SharedStorage {
    Stage stages[STAGES];
};

// Calls use(q k^T, stage, i) for the tiles first + i of the keys, with i below `count`, and returns that.
// head_of(tile, head) locates one head of a tile, where the values count as the heads after the keys.
// mask(scores, tile) gives minus infinity to the keys that a row does not see.
template <class Locate, class Mask, class Use>
inline int walk_keys(const Left (&q)[DEPTH], int key_head, int first, int count, Locate head_of, Mask mask, Use use) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    pipeline<STAGES>(
        count,
        [&](int i, int s) {
            load_async(memory.stages[s].keys, head_of(first + i, key_head));
            load_async(memory.stages[s].values, head_of(first + i, KEY_HEADS + key_head));
        },
        [&](int i, int s) {
            Tile scores = {};
            UNROLL for (int n = 0; n < DEPTH; n++) start_abt(scores, q[n], memory.stages[s].keys[n]);
            finish(scores);
            mask(scores, first + i);
            use(scores, memory.stages[s], i);
        });
    return count;
}

// One sequence's part of the KV cache. Rows from `tokens` on may hold anything, and read as zeros.
struct Pages {
    Matrix<T> pool;
    const int* table;
    int tokens;

    T* kv(int position) const { return pool[i64(__ldg(table + position / PAGE)) * PAGE + position % PAGE]; }
    Head operator()(int page, int head) const { return {kv(page * PAGE) + head * HEAD_DIM, pool.stride, tokens - page * PAGE}; }
};
