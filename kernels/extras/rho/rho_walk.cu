// Walks a sequence chunk by chunk, with one tile of the state, or of its gradient, in the registers of a warpgroup:
//
//     states[chunk] = rho;        rho = across rho + writes^T v           from the first chunk on
//     d_states[chunk] = d_rho;    d_rho = across d_rho + reads^T dy       from the last chunk back
//
// The first `walks` blocks go forward. A backward pass launches as many again, which go back at the same time.
// The carried states may be absent, and `initial` and `final` may be the same tensor.
#include "extras/rho/rho.cuh"

constexpr int STAGES = sizeof(T) == 2 ? 4 : 2;

struct SharedStorage {
    Shared keys[STAGES], values[STAGES];
    Across across[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 ? 3 : 2)
rho_walk(Vector<T> states, Matrix<float> final, Matrix<float> initial, Vector<T> writes, Matrix<T> v,
         Vector<T> d_states, Matrix<float> d_initial, Matrix<float> d_final, Vector<T> reads, Matrix<T> dy,
         Vector<Across> all_across, Vector<int> slots, Vector<int> positions, int length, int value_step, int walks) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    bool back = blockIdx.x >= walks;
    int walk = blockIdx.x % walks, strip = walk % STRIPS, tile = walk / STRIPS % ROW_TILES;
    int head = walk / (STRIPS * ROW_TILES) % HEADS, sequence = walk / (STRIPS * ROW_TILES) / HEADS;
    if (back) states = d_states, initial = d_final, final = d_initial, writes = reads, v = dy, value_step = WIDTH;
    wait_for_inputs();

    int chunks = ceil_div(length, TILE), tokens = unpadded(positions + i64(sequence) * length, length);
    auto chunk_at = [&](int i) { return Chunk(sequence, back ? chunks - 1 - i : i, head, length, tokens); };
    auto carried = [&](Matrix<float> rho) {
        float* corner = rho[slot_of(slots, sequence)] + i64(head * ROWS + tile * TILE) * WIDTH + strip * TILE;
        return Window<float>{corner, WIDTH, extent<ROWS>(tile), extent<WIDTH>(strip)};
    };

    Tile state = {};
    if (initial) add(state, carried(initial));
    pipeline<STAGES>(
        chunks,
        [&](int i, int s) {
            Chunk chunk = chunk_at(i);
            load_async<WARPGROUP>(memory.keys[s], chunk.operand(writes, tile));
            load_async<WARPGROUP>(memory.values[s], chunk.values(v, value_step, strip));
            load_async<WARPGROUP>(memory.across[s], chunk.across(all_across, tile));
        },
        [&](int i, int s) {
            const Across& across = memory.across[s];
            if (across.fresh && !back) state = {};
            store(chunk_at(i).state(states, tile, strip), state);
            each([&](Place at) { state[at] *= across.share[at.row]; });
            add_ab(state, load_left<true>(memory.keys[s]), memory.values[s]);
        });
    if (final) store(carried(final), state);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
