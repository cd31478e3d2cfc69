// Gives each choice a row. An expert's rows run from starts[expert] to starts[expert + 1] and fill whole tiles of
// `tile` rows, so that a GEMM's tile has one expert. Rows that only fill up, and unused tiles, get -1.
#include "moe/choices.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
sort_choices(Vector<int> row_of_choice, Vector<int> choice_of_row, Vector<int> expert_of_tile, Vector<int> starts,
             Vector<int> counts, Vector<int> by_warp, Vector<int> chosen, int count, int tile, int tiles) {
    int expert = blockIdx.x, experts = gridDim.x;
    wait_for_inputs();

    int before = 0, used = 0;  // tiles
    for (int other = lane_id(); other < experts; other += 32) {
        int own = ceil_div(counts[other], tile);
        used += own, before += other < expert ? own : 0;
    }
    before = warp_reduce(before, add_ints), used = warp_reduce(used, add_ints);
    int start = before * tile, end = start + ceil_div(counts[expert], tile) * tile;
    int next = start + warp_reduce(lane_id() < warp_id() ? by_warp[expert * WARPS + lane_id()] : 0, add_ints);
    each_choice(chosen, count, [&](int choice, bool own) {
        u32 lanes = __ballot_sync(~0u, own);
        int row = next + __popc(lanes & (1u << lane_id()) - 1);
        if (own) row_of_choice[choice] = row, choice_of_row[row] = choice;
        next += __popc(lanes);
    });

    if (threadIdx.x == 0) starts[expert] = start, starts[experts] = used * tile;
    for (int row = start + counts[expert] + threadIdx.x; row < end; row += THREADS) choice_of_row[row] = -1;
    for (int own = before + threadIdx.x; own < end / tile; own += THREADS) expert_of_tile[own] = expert;
    for (int spare = used + global_thread(); spare < tiles; spare += experts * THREADS) expert_of_tile[spare] = -1;
}

LAUNCH(THREADS, 0)
