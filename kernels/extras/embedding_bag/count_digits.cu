// counts[block][digit] = how many of the block's entries have that digit. In the end a thread takes one digit.
#include "extras/embedding_bag/digits.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
count_digits(Matrix<int> counts, Vector<Entry> entries, int count, int share, int shift) {
    Tally& tally = shared_memory<Tally>();
    wait_for_inputs();

    tally.count_all(entries, count, share, shift);
    int total = 0;
    UNROLL for (int warp = 0; warp < WARPS; warp++) total += tally.counters[warp][threadIdx.x];
    counts[blockIdx.x][threadIdx.x] = total;
}

LAUNCH(THREADS, sizeof(Tally))
