// Zeroes x where its 32 random bits fall below `threshold`, and scales the rest, in place.
#include "lib/common.cuh"
#include "lib/random.cuh"

extern "C" __global__ void __launch_bounds__(256)
dropout(Matrix<T> x, Vector<u64> seed, int site, u32 threshold, float scale, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (row >= rows) return;

    u64 key = random_bits(seed[0], site);
    auto values = load<VEC>(x[row] + col);
    float result[VEC];
    UNROLL for (int i = 0; i < VEC; i++)
        result[i] = random_bits(key, row * width + col + i) >> 32 < threshold ? 0.f : values[i] * scale;
    store(x[row] + col, result);
}

LAUNCH(256, 0)
