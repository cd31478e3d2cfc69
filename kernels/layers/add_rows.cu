// total += the sum of the rows of `parts`, for each sum of a table, in an order that depends on its shape alone.
// Where `share` is less than `rows`, each `share` rows overwrite a row of total, so that a tall matrix takes two rounds.
#include "lib/common.cuh"

constexpr int THREADS = 256;

struct Sum {
    Matrix<float> total;
    Matrix<T> parts;
    int rows, width, share, lanes;  // `lanes` threads, 1 or 64, share each VEC columns
};

struct Table {
    Sum sums[SUMS];
    int first_blocks[SUMS];  // 0 for the places that are not used
};

template <int LANES> inline void add_up(const Sum& own, int block) {
    constexpr int ACROSS = THREADS / LANES;
    __shared__ float sums[LANES][ACROSS][VEC];
    int blocks_across = ceil_div(own.width, ACROSS * VEC), part = block / blocks_across;
    int across = threadIdx.x % ACROSS, lane = threadIdx.x / ACROSS, col = (block % blocks_across * ACROSS + across) * VEC;
    int end = smaller(own.rows, (part + 1) * own.share);
    bool inside = col < own.width;
    wait_for_inputs();

    auto before = load<VEC>(own.total[part] + col, inside && lane == 0 && own.share >= own.rows);
    float sum[VEC] = {};
    _Pragma("unroll 8") for (int row = part * own.share + lane; row < end; row += LANES) {
        auto values = load<VEC>(own.parts[row] + col, inside);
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
    if (inside && lane == 0) store(own.total[part] + col, sum);
}

extern "C" __global__ void __launch_bounds__(THREADS) add_rows(const __grid_constant__ Table table) {
    int index = 0;
    UNROLL for (int i = 1; i < SUMS; i++)
        if (table.first_blocks[i] > 0 && blockIdx.x >= table.first_blocks[i]) index = i;
    const Sum& own = table.sums[index];
    if (own.lanes == 1) add_up<1>(own, blockIdx.x - table.first_blocks[index]);
    else add_up<64>(own, blockIdx.x - table.first_blocks[index]);
}

LAUNCH(THREADS, 0)
