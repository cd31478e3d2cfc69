// The operands of one chunk and head, by a warpgroup that takes the tiles of rho's rows in turn:
//
//     reads[t] = r_t w^t       writes[s] = k_s w^(tokens - 1 - s + LAG)       across = w^tokens
//     scores[t, s] = sum over the rows of r_t k_s w^(t - 1 - s + LAG), for s < t
//
// Each is 0 where a document's edge is in the way. For the `backward` pass, scores is transposed.
#include "extras/rho/shares.cuh"

constexpr int STAGES = sizeof(T) == 2 && !BY_ROW ? 4 : 2;

struct SharedStorage {
    Shared k[STAGES], r[BY_ROW ? STAGES : 1], operands;  // the last two only BY_ROW
    Decays decays[STAGES];
};

template <class Exponent> inline void store_decayed(Window<T> to, Shared& from, const Decays& decays, Exponent exponent) {
    Left values = load_left(from);
    Tile scaled;
    each([&](Place at) { scaled[at] = values[at] * decays.power(exponent(at.row), at.col); });
    store(to, scaled);
}

extern "C" __global__ void __launch_bounds__(WARPGROUP)
rho_scores(Vector<T> all_scores, Vector<T> reads, Vector<T> writes, Vector<Across> all_across, Matrix<T> r, Matrix<T> k,
           Vector<float> decay, Vector<int> positions, int length, int backward) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    wait_for_inputs();
    Chunk chunk = Chunk::numbered(blockIdx.x / HEADS, blockIdx.x % HEADS, positions, length);
    Exponents exponents(chunk, positions);

    Tile scores = {};
    pipeline<STAGES>(
        ROW_TILES,
        [&](int tile, int s) {
            load_async<WARPGROUP>(memory.k[s], chunk.keys(k, tile));
            if (BY_ROW) load_async<WARPGROUP>(memory.r[s], chunk.keys(r, tile));
            memory.decays[s].fill(decay, chunk.head, tile);
        },
        [&](int tile, int s) {
            Shared &keys = memory.k[s], &readers = BY_ROW ? memory.r[s] : keys;
            const Decays& decays = memory.decays[s];
            store_decayed(chunk.operand(reads, tile), readers, decays, [&](int t) { return exponents.from_start(t); });
            store_decayed(chunk.operand(writes, tile), keys, decays, [&](int t) { return exponents.to_end(t); });
            Across& across = *chunk.across(all_across, tile);
            if (threadIdx.x < TILE) across.share[threadIdx.x] = decays.power(exponents.across(), threadIdx.x);
            if (threadIdx.x == 0) across.fresh = exponents.starts & 1;

            if constexpr (BY_ROW) {
                NO_UNROLL for (Level level = {1}; level.half < TILE; level.half *= 2) {
                    level.fill(memory.operands, readers, keys, decays);
                    Tile dots = {};
                    add_abt(dots, &memory.operands, &memory.operands);
                    each([&](Place at) { scores[at] += level.parts(at.row, at.col) ? dots[at] : 0.f; });
                }
            } else {
                add_abt(scores, &keys, &keys);
            }
        });

    // So far it is symmetric.
    each([&](Place at) {
        int n = exponents.between(backward ? at.col : at.row, backward ? at.row : at.col);
        float seen = BY_ROW ? scores[at] : scores[at] * memory.decays[0].power(n);
        scores[at] = n == NOTHING ? 0.f : seen;
    });
    store(chunk.scores(all_scores), scores);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
