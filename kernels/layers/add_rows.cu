// total += the sum of the rows of `parts`, in an order that depends on the shape alone.
// LANES threads share each VEC columns. Block rows of `share` rows each go to their own row of
// total, which they then overwrite, so that a tall matrix can be summed in two rounds.
#include "lib/common.cuh"

constexpr int THREADS = 256, ACROSS = THREADS / LANES;

extern "C" __global__ void __launch_bounds__(THREADS)
add_rows(Matrix<float> total, Matrix<T> parts, int rows, int width, int share) {
    __shared__ float sums[LANES][ACROSS][VEC];
    int blocks_across = ceil_div(width, ACROSS * VEC), part = blockIdx.x / blocks_across;
    int across = threadIdx.x % ACROSS, lane = threadIdx.x / ACROSS, col = (blockIdx.x % blocks_across * ACROSS + across) * VEC;
    bool inside = col < width;
    wait_for_inputs();

    auto before = load<VEC>(total[part] + col, inside && lane == 0 && share >= rows);
    float sum[VEC] = {};
    _Pragma("unroll 8") for (int row = part * share + lane; row < smaller(rows, (part + 1) * share); row += LANES) {
        auto values = load<VEC>(parts[row] + col, inside);
        UNROLL for (int i = 0; i < VEC; i++) sum[i] += values[i];
    }
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLL for (int i = 0; i < VEC; i++)
            if (lane >= half && lane < 2 * half) sums[lane][across][i] = sum[i];
        __syncthreads();
        UNROLL for (int i = 0; i < VEC; i++)
            if (lane < half) sum[i] += sums[lane + half][across][i];
    }
    UNROLL for (int i = 0; i < VEC; i++) sum[i] += before[i];
    if (inside && lane == 0) store(total[part] + col, sum);
}

LAUNCH(THREADS, 0)
