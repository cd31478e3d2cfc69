// positions[t] = the tokens since the row's last reset, or `first` + t if there has been none. `resets` may be absent.
// A block takes a row, and a thread a stretch of it.
#include "lib/common.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
count_positions(Matrix<int> positions, Matrix<u8> resets, int length, int first) {
    __shared__ int last_resets[THREADS];
    int from = i64(length) * threadIdx.x / THREADS, end = i64(length) * (threadIdx.x + 1) / THREADS;
    auto resets_at = [&](int t) { return resets && resets[blockIdx.x][t]; };
    wait_for_inputs();

    int start = -first;  // of the document
    for (int t = from; t < end; t++) start = resets_at(t) ? t : start;
    last_resets[threadIdx.x] = start;
    __syncthreads();

    start = -first;
    for (int earlier = 0; earlier < threadIdx.x; earlier++) start = larger(start, last_resets[earlier]);
    for (int t = from; t < end; t++) {
        start = resets_at(t) ? t : start;
        positions[blockIdx.x][t] = t - start;
    }
}

LAUNCH(THREADS, 0)
