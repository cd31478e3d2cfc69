// out = a b (+ bias) (+ out) on Hopper, in 16 bits. Constants and slices as in gemm_tiled.cu, and CLUSTER.
//
// A block stays on its SM and works through its share of the output. One thread keeps a ring of
// stages full through the copy engine; each of ROW_TILES warpgroups multiplies 64 rows. The
// CLUSTER blocks of a cluster sit above one another and load each tile of b once between them.
#include "lib/common.cuh"
#include "lib/hopper.cuh"

constexpr int TILE = 64, WARPS = 4 * ROW_TILES, THREADS = 32 * WARPS + 128;
constexpr int BOX_COLS = 128 / sizeof(Out);  // a warp stores 16 rows of 128 bytes at a time
constexpr int BAND = 16 / CLUSTER;           // clusters that run down a column before moving right, for L2

struct alignas(1024) Stage {
    T a[ROW_TILES][TILE * TILE], b[COL_TILES][TILE * TILE];
};

struct alignas(1024) Box {
    u8 bytes[16 * 128];

    u8* at(int row, int byte) { return bytes + row * 128 + (byte ^ row % 8 * 16); }
};

constexpr int STAGES = smaller(8, (SHARED_LIMIT - 2 * WARPS * sizeof(Box) - 1024) / sizeof(Stage));

struct Memory {
    Stage stages[STAGES];
    Box boxes[WARPS][2];
    Barrier full[STAGES], empty[STAGES];
};

struct Ring {
    int stage = 0, parity = 0;

    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

struct Job {
    int top, left, slice, first_k, steps;
};

template <class Work> inline void for_each_job(int m, int n, int k, int slice_k, Work work) {
    int down = ceil_div(m, CLUSTER * ROW_TILES * TILE), across = ceil_div(n, COL_TILES * TILE);
    int jobs = down * across * ceil_div(k, slice_k);
    for (int job = blockIdx.x / CLUSTER; job < jobs; job += gridDim.x / CLUSTER) {
        int slice = job / (down * across), in_slice = job % (down * across);
        int band_top = in_slice / (BAND * across) * BAND, in_band = in_slice % (BAND * across);
        int height = smaller(BAND, down - band_top);
        int row = (band_top + in_band % height) * CLUSTER + blockIdx.x % CLUSTER;
        work(Job{row * ROW_TILES * TILE, in_band / height * COL_TILES * TILE, slice, slice * slice_k,
                 ceil_div(smaller(slice_k, k - slice * slice_k), TILE)});
    }
}

template <bool K_IN_ROW, int BLOCKS> inline void fetch(T* tile, const TensorMap& map, int outer, int inner, Barrier& full) {
    map.load<BLOCKS>(tile, K_IN_ROW ? outer : inner, K_IN_ROW ? inner : outer, full);
}

inline void produce(Memory& memory, Ring& ring, Job job, const TensorMap& a, const TensorMap& b) {
    for (int step = 0; step < job.steps; step++, ring.advance()) {
        Stage& stage = memory.stages[ring.stage];
        Barrier& full = memory.full[ring.stage];
        int inner = job.first_k + step * TILE;
        memory.empty[ring.stage].wait(ring.parity ^ 1);
        full.arrive_expecting(sizeof(Stage));
        UNROLL for (int i = 0; i < ROW_TILES; i++) fetch<A_K_IN_ROW, 1>(stage.a[i], a, job.top + i * TILE, inner, full);
        UNROLL for (int j = 0; j < COL_TILES; j++)
            if (j % CLUSTER == blockIdx.x % CLUSTER) fetch<B_K_IN_ROW, CLUSTER>(stage.b[j], b, job.left + j * TILE, inner, full);
    }
}

using Sums = float[32 * COL_TILES];

inline void multiply(Sums& sums, Memory& memory, Ring& ring, int steps, int warpgroup) {
    auto release = [&](int stage) {
        if (threadIdx.x % 128 >= CLUSTER) return;
        if constexpr (CLUSTER == 1) memory.empty[stage].arrive();
        else memory.empty[stage].arrive_at(threadIdx.x % 128);
    };
    int previous = 0;
    pin(sums);
    for (int step = 0; step < steps; step++, ring.advance()) {
        Stage& stage = memory.stages[ring.stage];
        memory.full[ring.stage].wait(ring.parity);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4; k++)
            wgmma<T, A_K_IN_ROW, B_K_IN_ROW>(sums, describe<A_K_IN_ROW>(stage.a[warpgroup], k), describe<B_K_IN_ROW>(stage.b, k));
        wgmma_commit();
        wgmma_wait<1>();  // this step runs on while the one before gives its stage back
        if (step > 0) release(previous);
        previous = ring.stage;
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous);
}

// Adds `rows` x `cols` values from `from` to a warp's 16 rows.
inline void add(Sums& sums, const float* from, i64 stride, int rows, int cols) {
    UNROLL for (int i = 0; i < 32 * COL_TILES; i++) {
        int row = lane_id() / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        if (row < rows && col < cols) sums[i] += from[row * stride + col];
    }
}

// Sends a warp's 16 rows out through its two boxes in turn.
inline void send(const Sums& sums, Box* boxes, int& turn, const TensorMap& out, int top, int left) {
    int lane = lane_id();
    UNROLL for (int col = 0; col < COL_TILES * TILE; col += BOX_COLS) {
        Box& box = boxes[turn ^= 1];
        if (lane == 0) wait_stores<1>();
        __syncwarp();
        UNROLL for (int part = 0; part < 4; part++) {
            const float* values = sums + col / 2 + part * BOX_COLS / 8;
            if constexpr (sizeof(Out) == 2) {
                u32 words[4];
                UNROLL for (int i = 0; i < 4; i++) words[i] = pack<Out>(values[2 * i], values[2 * i + 1]);
                store_matrices(box.at(lane % 16, 32 * part + lane / 16 * 16), words);
            } else {
                store<2>((float*)box.at(lane / 4, 32 * part + lane % 4 * 8), {values[0], values[1]});
                store<2>((float*)box.at(lane / 4 + 8, 32 * part + lane % 4 * 8), {values[2], values[3]});
            }
        }
        fence_shared();
        __syncwarp();
        if (lane == 0) out.store(&box, top, left + col);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
gemm_wgmma(const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
           Matrix<Out> out, Vector<float> bias, int m, int n, int k, int slice_k, int slice_rows) {
    Memory& memory = shared_memory<Memory>();
    if (threadIdx.x == 0) {
        a.prefetch(), b.prefetch(), out_map.prefetch();
        for (int s = 0; s < STAGES; s++) memory.full[s].init(1), memory.empty[s].init(CLUSTER * ROW_TILES);
    }
    if constexpr (CLUSTER > 1) cluster_sync();
    else __syncthreads();
    wait_for_inputs();

    Ring ring;
    int warp = shuffle(warp_id(), 0);  // through a shuffle, so that the compiler knows it is uniform
    if (warp >= WARPS) {
        if constexpr (ROW_TILES > 1) shrink_registers<40>();
        if (threadIdx.x == 32 * WARPS) for_each_job(m, n, k, slice_k, [&](Job job) { produce(memory, ring, job, a, b); });
    } else {
        if constexpr (ROW_TILES > 1) grow_registers<232>();
        int turn = 0;
        for_each_job(m, n, k, slice_k, [&](Job job) {
            Sums sums = {};
            multiply(sums, memory, ring, job.steps, warp / 4);
            int top = job.top + 16 * warp;
            if (top >= m) return;
            if (bias) add(sums, bias + job.left, 0, 16, n - job.left);
            if constexpr (ACCUMULATE) add(sums, (const float*)out[top] + job.left, out.stride, m - top, n - job.left);
            send(sums, memory.boxes[warp], turn, out_map, job.slice * slice_rows + top, job.left);
        });
        if (lane_id() == 0) wait_stores<0>();
    }
    if constexpr (CLUSTER > 1) cluster_sync();  // no block leaves while another may still signal it
}

LAUNCH(THREADS, sizeof(Memory))
