// Attention over the KV cache, which kv_append has brought up to date. A block takes one head of a tile of queries.
// Tiles of keys are pages, wherever the row starts, so a cut between two passes changes no bit.
#include "attention/softmax.cuh"
#include "lib/positions.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 5 - DEPTH : 1)
attention_prefill(Matrix<T> y, Matrix<T> queries, Matrix<T> pool, Matrix<int> page_table, Matrix<int> positions, int length,
                  float scale) {
    // A head's tiles run together, so that its keys stay in L2, and the longest walk starts first.
    int tiles = ceil_div(length, TILE), top = (tiles - 1 - blockIdx.x % tiles) * TILE;
    int head = blockIdx.x / tiles % HEADS, sequence = blockIdx.x / tiles / HEADS;
    auto own = [&](Matrix<T> x) { return Head{x[i64(sequence) * length + top] + head * HEAD_DIM, x.stride, length - top}; };
    wait_for_inputs();

    int count = smaller(unpadded(positions[sequence], length) - top, TILE), start = positions[sequence][top];
    Pages pages{pool, page_table[sequence], count > 0 ? start + count : 0};
    Left q[DEPTH];
    UNROLL for (int n = 0; n < DEPTH; n++) q[n] = load_left(own(queries)[n]);
    auto mask = [&](Tile& scores, int page) {
        int ahead = start - page * PAGE;  // of the first query, over the page's first key
        if (ahead >= PAGE) return;
        each([&](Place at) {
            if (at.col > ahead + at.row) scores[at] = -infinity();
        });
    };
    auto walk = [&](auto use) { return walk_keys(q, head / GROUP, 0, ceil_div(pages.tokens, PAGE), pages, mask, use); };
    attend(own(y), scale, walk, [](int, float) {});
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
