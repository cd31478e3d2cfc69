// y = the sum over a read's edges of w q^T slot.
//
// A block makes ACROSS * VEC columns of one head of one read. Its threads take VEC columns each and deal the slots' rows
// out among themselves; their sums meet in shared memory. Neighbouring blocks read the same slots, which L2 keeps.
#include "extras/graph_memory/memory.cuh"

constexpr int DOWN = THREADS / ACROSS, COLUMNS = ACROSS * VEC, PARTS = ceil_div(WIDTH, COLUMNS);

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
memory_read(Matrix<Out> y, Matrix<T> q, Matrix<float> state, Vector<int> edges, Matrix<T> hub_weights, int cells, int slots,
            int hubs, int reads) {
    __shared__ float sums[DOWN][COLUMNS];
    int left = blockIdx.x % PARTS * COLUMNS, head = blockIdx.x / PARTS % HEADS, reader = blockIdx.x / PARTS / HEADS;
    int cell = reader / reads, start = reader % (cells * reads), down = threadIdx.x / ACROSS, col = threadIdx.x % ACROSS * VEC;
    Weights weights(hub_weights, slots, hubs);
    wait_for_inputs();

    const T* query = q[cell] + head * LATENT;
    float sum[VEC] = {};
    for (int edge = edges[start], end = edges[start + 1]; edge < end; edge++) {
        int slot = edges[edge];
        float weight = weights(cell, slot);
        const float* columns = state[i64(cell / cells) * slots + slot] + left + col;
        _Pragma("unroll 8") for (int top = 0; top < LATENT; top += DOWN) {
            bool inside = top + down < LATENT && left + col < WIDTH;
            auto row = load<VEC>(columns + slot_row(head, top + down), inside);
            float factor = weight * load<1>(query + top + down, inside)[0];
            UNROLL for (int i = 0; i < VEC; i++) sum[i] = fmaf(factor, row[i], sum[i]);
        }
    }

    UNROLL for (int i = 0; i < VEC; i++) sums[down][col + i] = sum[i];
    __syncthreads();
    for (int e = threadIdx.x; e < smaller(COLUMNS, WIDTH - left); e += THREADS) {
        float total = 0.f;
        for (int i = 0; i < DOWN; i++) total += sums[i][e];
        y[cell][(reader % reads * HEADS + head) * WIDTH + left + e] = narrow<Out>(total);
    }
}

LAUNCH(THREADS, 0)
