// out = a b (+ bias) (+ out) on Hopper, in 16 bits. Constants and slices as in gemm_tiled.cu, and CLUSTER.
// ring.cuh says which thread owns what.
#include "gemm/ring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
gemm_wgmma(const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
           Matrix<Out> out, Vector<float> bias, int m, int n, int k, int slice_k, int slice_rows) {
    take_roles<Tiles>(
        [&] { a.prefetch(), b.prefetch(), out_map.prefetch(); },
        [&](auto& ring) { for_each_job(m, n, k, slice_k, [&](Job job) { produce_for<ACCUMULATE>(out_map, ring, job, a, b); }); },
        [&](auto& ring, int warp) {
            int turn = 0;
            for_each_job(m, n, k, slice_k, [&](Job job) {
                Sums sums = {};
                multiply_halves<T>(sums, ring, job.steps, warp / 4);
                int top = job.top + 16 * warp;
                if (top >= m) return;
                if (bias) add(sums, bias + job.left, 0, 16, n - job.left);
                if constexpr (ACCUMULATE) add<true>(sums, (const float*)out[top] + job.left, out.stride, m - top, n - job.left);
                send(sums, ring.memory.boxes[warp], turn, out_map, job.slice * slice_rows + top, job.left);
            });
        });
}

LAUNCH(THREADS, sizeof(SharedStorage<Tiles>))
