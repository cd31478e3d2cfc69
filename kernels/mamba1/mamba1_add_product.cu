// out += a b for a small k, at the speed of reading and writing `out`. It adds what flows back through x_proj to the
// gradient that the scan left. A block takes one tile. Constants: T, ALIGNED.
#include "lib/tile.cuh"

struct SharedStorage {
    Shared before, a, b;
};

extern "C" __global__ void __launch_bounds__(WARPGROUP)
mamba1_add_product(Matrix<T> out, Matrix<T> a, Matrix<T> b, int m, int n, int k) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int across = ceil_div(n, TILE), top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    Window<T> target = window(out, top, left, m - top, n - left);
    wait_for_inputs();

    load_async<WARPGROUP>(memory.before, target);
    Tile sums = {};
    pipeline<1>(
        ceil_div(k, TILE),
        [&](int step, int) {
            int inner = step * TILE;
            load_async<WARPGROUP>(memory.a, window(a, top, inner, m - top, k - inner));
            load_async<WARPGROUP>(memory.b, window(b, inner, left, k - inner, n - left));
        },
        [&](int, int) { add_ab(sums, load_left(memory.a), memory.b); });
    Left before = load_left(memory.before);
    each([&](Place at) { sums[at] += before[at]; });
    store(target, sums);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
