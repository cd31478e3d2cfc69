// The first half of a decode step: a block takes one span of one key head. The rows of its tile of queries are the heads
// that share that key head. The block whose span holds the new token first writes its keys and values to the cache.
#include "attention/softmax.cuh"

constexpr int HEAD_TILES = ceil_div(GROUP, TILE);

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 5 - DEPTH : 1)
attention_step_spans(Vector<SpanSums> all_sums, Matrix<T> pool, Matrix<T> queries, Matrix<T> kv, Matrix<int> page_table,
                     Matrix<int> positions, int spans, float scale) {
    int first_head = blockIdx.x % HEAD_TILES * TILE, key_head = blockIdx.x / HEAD_TILES % KEY_HEADS;
    int span = blockIdx.x / (HEAD_TILES * KEY_HEADS) % spans, sequence = blockIdx.x / (HEAD_TILES * KEY_HEADS) / spans;
    int heads = GROUP - first_head, head = key_head * GROUP + first_head;
    wait_for_inputs();

    int position = positions[sequence][0], first = span * SPAN_PAGES, last = position / PAGE;
    if (position < 0 || first > last) return;
    Pages pages{pool, page_table[sequence], position + 1};
    Head own{queries[sequence] + head * HEAD_DIM, HEAD_DIM, heads};
    Left q[DEPTH];
    UNROLL for (int n = 0; n < DEPTH; n++) q[n] = load_left(own[n]);
    if (last < first + SPAN_PAGES) {
        for (int i = threadIdx.x; i < 2 * HEAD_DIM; i += WARPGROUP) {
            int col = i / HEAD_DIM * KEYS + key_head * HEAD_DIM + i % HEAD_DIM;
            pages.kv(position)[col] = kv[sequence][col];
        }
        __syncthreads();
    }

    PartialSoftmax partial;
    auto mask = [&](Tile& scores, int page) {
        if (page < last) return;
        each([&](Place at) {
            if (at.col > position % PAGE) scores[at] = -infinity();
        });
    };
    auto add = [&](Tile& scores, Stage& stage, int) { partial.add(scores, stage, scale * LOG2_E); };
    walk_keys(q, key_head, first, smaller(SPAN_PAGES, last + 1 - first), pages, mask, add);

    auto sums = [&](int row) -> SpanSums& { return all_sums[(i64(sequence) * HEADS + head + row) * spans + span]; };
    UNROLL for (int r = 0; r < 2; r++) {
        int row = place(2 * r).row;
        float total = partial.total(r);
        if (row < heads && lane_id() % 4 == 0) sums(row).peak = partial.peak[r], sums(row).total = total;
    }
    UNROLL for (int n = 0; n < DEPTH; n++) {
        each([&](Place at) {
            if (at.row < heads && n * TILE + at.col < HEAD_DIM) sums(at.row).out[n * TILE + at.col] = partial.out[n][at];
        });
    }
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
