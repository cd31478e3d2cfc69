// Moves each entry behind those with a smaller digit, and behind the earlier ones with its own. A thread first takes one
// digit, and sets each warp's counter to where its first such entry goes. The grid is that of count_digits.
#include "extras/embedding_bag/digits.cuh"

// The sum of the values of the block's earlier threads.
inline int sum_before(int value) {
    __shared__ int of_warp[WARPS];
    int sum = value;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        int earlier = shuffle(sum, larger(lane_id() - gap, 0));
        sum += lane_id() >= gap ? earlier : 0;
    }
    if (lane_id() == 31) of_warp[warp_id()] = sum;
    __syncthreads();
    UNROLL for (int warp = 0; warp < WARPS; warp++) sum += warp < warp_id() ? of_warp[warp] : 0;
    return sum - value;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
sort_by_digit(Vector<Entry> sorted, Matrix<int> counts, Vector<Entry> entries, int count, int share, int shift) {
    Tally& tally = shared_memory<Tally>();
    wait_for_inputs();

    int total = 0, place = 0;
    _Pragma("unroll 16") for (int block = 0; block < gridDim.x; block++) {
        int some = counts[block][threadIdx.x];
        total += some, place += block < blockIdx.x ? some : 0;
    }
    place += sum_before(total);

    tally.count_all(entries, count, share, shift);
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        int some = tally.counters[warp][threadIdx.x];
        tally.counters[warp][threadIdx.x] = place, place += some;
    }
    __syncthreads();
    tally.count_on(entries, count, share, shift, [&](Entry entry, int to) { sorted[to] = entry; });
}

LAUNCH(THREADS, sizeof(Tally))
