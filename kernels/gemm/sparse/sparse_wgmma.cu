// out (m x n) = x w^T (+ bias) with wgmma.sp. The sparse side must be the left one, so this is the product of
// gemm/ring.cuh for w x^T: a block takes a record's outputs, a panel for each warp, and COL_TILES tiles of tokens,
// which the blocks of a cluster share.
constexpr int ROW_TILES = 2;
constexpr bool A_K_IN_ROW = true, B_K_IN_ROW = true;

#include "gemm/sparse/record.cuh"
#include "gemm/ring.cuh"
#include "lib/sparse_hopper.cuh"

constexpr int LINES = sizeof(Record) / 128;

struct alignas(1024) Stage {
    Record w;  // swizzled like any tile, places and all
    T x[COL_TILES][TILE * INPUTS];
};

// The sums go straight out, which leaves room for a further stage.
template <> struct SharedStorage<Stage> {
    static constexpr int STAGES = smaller(12, (SHARED_LIMIT - 1024) / sizeof(Stage));

    Stage stages[STAGES];
    Barrier full[STAGES], empty[STAGES];
};

inline void produce(Ring<Stage>& ring, Job job, const TensorMap& x, const TensorMap& w, int band) {
    for (int index = 0; index < TERMS * job.steps; index++, ring.advance()) {
        Stage& stage = ring.memory.stages[ring.index];
        Barrier& full = ring.memory.full[ring.index];
        Step step(index, job.steps);
        ring.memory.empty[ring.index].wait(ring.parity ^ 1);
        full.arrive_expecting(sizeof(Stage));
        w.load(&stage.w, (band * PARTS * job.steps + step.record) * LINES, 0, full);
        UNROLL for (int j = 0; j < COL_TILES; j++)
            if (j % CLUSTER == blockIdx.x % CLUSTER) x.load<CLUSTER>(stage.x[j], job.left + j * TILE, step.input, full);
    }
}

// A warpgroup waits for each step's end, since the next overwrites the places. The other one keeps the cores busy.
inline void multiply(Sums& sums, Ring<Stage>& ring, int steps, int warp) {
    int entry = Record::entry(lane_id()) ^ 2 * warp;
    pin(sums);
    NO_UNROLL for (int step = 0; step < steps; step++, ring.advance()) {
        Stage& stage = ring.filled();
        Places places = stage.w.places[warp][entry];
        wgmma_begin();
        UNROLL for (int k = 0; k < 2; k++)
            wgmma_sparse<T>(sums, describe<true>(stage.w.values, warp / 4 * 2 + k), places.words[k], describe<true>(stage.x, 2 * k));
        wgmma_commit();
        wgmma_wait<0>();
        ring.release(ring.index);
    }
    pin(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
sparse_wgmma(Matrix<Out> out, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, Vector<float> bias,
             int m, int n, int k) {
    auto for_each_job = [&](auto work) {
        Shares shares(n, m);
        for (int job = blockIdx.x / CLUSTER; job < shares.count(); job += gridDim.x / CLUSTER) work(shares.job<false>(job, k));
    };
    take_roles<Stage>(
        [&] { x.prefetch(), w.prefetch(); },
        // A block beyond the last band takes that again: zeros would be invalid places.
        [&](auto& ring) { for_each_job([&](Job job) { produce(ring, job, x, w, smaller(job.top, n - 1) / OUTPUTS); }); },
        [&](auto& ring, int warp) {
            for_each_job([&](Job job) {
                Sums sums = {};
                multiply(sums, ring, TERMS * job.steps, warp);
                write_panel(out, sums, bias, job.top + 16 * warp, job.left, n, m);
            });
        });
}

LAUNCH(THREADS, sizeof(SharedStorage<Stage>))
