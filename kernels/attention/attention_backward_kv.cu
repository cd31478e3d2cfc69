// The gradients of the keys and values, with P and dS as in attention_backward_queries:
//
//     dv = P^T dy          dk = scale dS^T q
//
// A block holds one head of a tile of kv, and walks every query of the group that sees them, so that the sums stay
// in its registers. Here a row is a key and a column is a query. Carried tokens are left out without `d_earlier`.
#include "attention/row.cuh"

struct Stage {
    Shared q[DEPTH], dy[DEPTH];
    SoftmaxStats stats;
};

// The block's own keys and values wait in shared memory if they fit, and are otherwise read from L2 each time.
constexpr bool KEPT = sizeof(Stage) + 2 * DEPTH * sizeof(Shared) <= SHARED_LIMIT;
constexpr int KEPT_BYTES = KEPT * 2 * DEPTH * sizeof(Shared), STAGES = smaller(2, (SHARED_LIMIT - KEPT_BYTES) / sizeof(Stage));

struct SharedStorage {
    Stage stages[STAGES];
    Shared keys[DEPTH], values[DEPTH];  // only if KEPT
};

// How many tiles of queries, from `first` on, reach back to before the key `end`.
inline int count_readers(const Row& row, int first, int end) {
    int count = 0;
    for (int t = (first + lane_id()) * TILE; t < row.length; t += 32 * TILE) count += row.first_seen(t) < end;
    count = warp_reduce(count, [](int a, int b) { return a + b; });
    return shuffle(count, 0);  // so that the compiler knows it is the same in every lane
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, FAST ? 4 - DEPTH : 1)
attention_backward_kv(Matrix<T> d_kv, Matrix<T> d_earlier, Vector<SoftmaxStats> all_stats, Rows<T, DY_STRIDE> dy, Qkv q,
                      Qkv kv, Matrix<T> earlier, Matrix<int> positions, int length, int capacity, float scale) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int before = d_earlier ? ceil_div(capacity, TILE) : 0, tiles = before + ceil_div(length, TILE);
    int tile = int(blockIdx.x % tiles) - before, head = blockIdx.x / tiles % KEY_HEADS, first = larger(tile, 0);
    wait_for_inputs();
    Row row(blockIdx.x / tiles / KEY_HEADS, positions, length, capacity);
    int readers = count_readers(row, first, (tile + 1) * TILE);
    if (readers == 0) return;

    Head keys = row.head(kv, earlier, tile, head), values = row.head(kv, earlier, tile, KEY_HEADS + head);
    if constexpr (KEPT) load_async(memory.keys, keys), load_async(memory.values, values);
    float factor = scale * LOG2_E;
    Tile dk[DEPTH] = {}, dv[DEPTH] = {};
    pipeline<STAGES>(
        readers * GROUP,
        [&](int i, int s) {
            int query_tile = first + i / GROUP, query_head = head * GROUP + i % GROUP;
            load_async(memory.stages[s].q, row.head(q, query_tile, query_head));
            load_async(memory.stages[s].dy, row.head(dy, query_tile, query_head));
            load_async<WARPGROUP>(memory.stages[s].stats, row.stats(all_stats, query_tile, query_head));
        },
        [&](int i, int s) {
            Stage& stage = memory.stages[s];
            const SoftmaxStats& stats = stage.stats;
            Tile scores = {}, d_weights = {};
            auto start_with = [&](Tile& sums, Shared* kept, Head own, Shared* others) {
                if constexpr (KEPT) start_abt<DEPTH>(sums, kept, others);
                else UNROLL for (int n = 0; n < DEPTH; n++) start_abt(sums, load_left(own[n]), others[n]);
            };
            start_with(scores, memory.keys, keys, stage.q);
            finish(scores);
            int query_tile = first + i / GROUP;
            if (query_tile == tile || tile * TILE < stats.first_seen[TILE - 1]) {
                each([&](Place at) {
                    int key = tile * TILE + at.row;
                    if (key < stats.first_seen[at.col] || key > query_tile * TILE + at.col) scores[at] = -infinity();
                });
            }
            start_with(d_weights, memory.values, values, stage.dy);
            each([&](Place at) { scores[at] = fast_exp2(fmaf(scores[at], factor, -stats.log_total[at.col])); });
            Left weights = to_left(scores);
            finish(d_weights);
            UNROLL for (int n = 0; n < DEPTH; n++) start_ab(dv[n], weights, stage.dy[n]);
            Left d_scores = make_left([&](Place at) { return scores[at] * (d_weights[at] - stats.mean[at.col]); });
            UNROLL for (int n = 0; n < DEPTH; n++) start_ab(dk[n], d_scores, stage.q[n]);
            finish(dv, dk);
        });

    UNROLL for (int n = 0; n < DEPTH; n++) {
        each([&](Place at) { dk[n][at] *= scale; });
        store(row.head(d_kv, d_earlier, tile, head)[n], dk[n]);
        store(row.head(d_kv, d_earlier, tile, KEY_HEADS + head)[n], dv[n]);
    }
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage) + KEPT_BYTES)
