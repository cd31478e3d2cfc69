// Counts the choices of each expert, in all and within each warp's run.
#include "moe/choices.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
count_choices(Vector<int> counts, Vector<int> by_warp, Vector<int> chosen, int count) {
    wait_for_inputs();
    int found = 0;
    each_choice(chosen, count, [&](int, bool own) { found += own; });
    int in_run = warp_reduce(found, add_ints), total = block_reduce<THREADS>(found, add_ints);
    if (lane_id() == 0) by_warp[blockIdx.x * WARPS + warp_id()] = in_run;
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

LAUNCH(THREADS, 0)
