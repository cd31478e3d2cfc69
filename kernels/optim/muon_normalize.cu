// Divides each matrix of directions by its norm, and pads it with zeros to `tall` x `wide`. PARTS blocks share each.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
muon_normalize(Matrix<T> out, Matrix<float> directions, Vector<float> square_sums, int rows, int cols, int tall, int wide) {
    static_assert(PARTS <= 256);
    wait_for_inputs();
    i64 matrix = blockIdx.x / PARTS;
    float norm = sqrtf(block_sum<256>(threadIdx.x < PARTS ? square_sums[matrix * PARTS + threadIdx.x] : 0.f));
    float scale = 1.f / fmaxf(norm, 1e-7f);
    _Pragma("unroll 4") for (int at = blockIdx.x % PARTS * 256 + threadIdx.x; at < tall * (wide / VEC); at += PARTS * 256) {
        int row = at / (wide / VEC), col = at % (wide / VEC) * VEC;
        auto loaded = load<VEC>(directions[matrix * rows + row] + col, row < rows && col < cols);
        float values[VEC];
        UNROLL for (int i = 0; i < VEC; i++) values[i] = loaded[i] * scale;
        store(out[matrix * tall + row] + col, values);
    }
}

LAUNCH(256, 0)
