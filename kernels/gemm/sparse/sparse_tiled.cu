// out (m x n) = x w^T (+ bias) with mma.sp, for any GPU. A block takes a record's outputs and COL_TILES tiles of
// tokens. Each of its four warps has half of the outputs, as four panels, and half of the tokens.
#include "gemm/sparse/record.cuh"
#include "lib/sparse.cuh"
#include "lib/tile.cuh"

constexpr int STAGES = 3, TOKENS = COL_TILES * TILE, OCTETS = TOKENS / 16;

struct Stage {
    Shared values, x[COL_TILES];
    Places places[8][16];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP)
sparse_tiled(Matrix<Out> out, Matrix<T> x, Vector<Record> w, Vector<float> bias, int m, int n, int width, int steps) {
    auto& stages = shared_memory<Stage[STAGES]>();
    int bands = ceil_div(n, OUTPUTS), band = blockIdx.x % bands, first_token = blockIdx.x / bands * TOKENS;
    int lane = lane_id(), half = warp_id() % 2, token = warp_id() / 2 * TOKENS / 2;
    wait_for_inputs();

    float sums[4][4 * OCTETS] = {};
    pipeline<STAGES>(
        TERMS * steps,
        [&](int index, int s) {
            Step step(index, steps);
            Record& record = w[i64(band) * PARTS * steps + step.record];
            load_async<WARPGROUP>(stages[s].values, Window<T>{record.values[0], TILE, TILE, TILE});
            load_async<WARPGROUP>(stages[s].places, &record.places);
            UNROLL for (int j = 0; j < COL_TILES; j++) {
                int top = first_token + j * TILE;
                load_async<WARPGROUP>(stages[s].x[j], window(x, top < m ? top : 0, step.input, m - top, width - step.input));
            }
        },
        [&](int, int s) {
            Stage& stage = stages[s];
            UNROLL for (int k = 0; k < 2; k++) {
                u32 kept[4][4], places[4], right[4];
                UNROLL for (int panel = 0; panel < 4; panel++) {
                    load_matrices<false>(kept[panel], stage.values.at(16 * panel + lane % 16, 32 * half + 16 * k + lane / 16 * 8));
                    places[panel] = stage.places[4 * half + panel][Record::entry(lane)].words[k];
                }
                UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                    load_matrices<false>(right, stage.x[token / TILE].at(token % TILE + 8 * octet + lane % 8, 32 * k + lane / 8 * 8));
                    UNROLL for (int panel = 0; panel < 4; panel++) mma_sparse<T>(sums[panel] + 4 * octet, kept[panel], places[panel], right);
                }
            }
        });
    UNROLL for (int panel = 0; panel < 4; panel++)
        write_panel(out, sums[panel], bias, band * OUTPUTS + 64 * half + 16 * panel, first_token + token, n, m);
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
