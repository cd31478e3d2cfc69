// scale = the mean size, or beyond ternary twice that / LARGEST, and the whole matrix's codes.
// Every block adds up the `count` parts that size_sums left. Then a thread takes VEC neighbours.
#include "extras/bitnet/codes.cuh"

extern "C" __global__ void __launch_bounds__(256)
tensor_codes(Matrix<Code> codes, Vector<float> scales, Matrix<T> x, Vector<f64> parts, int count, int rows, int width) {
    auto [row, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();

    auto values = load<VEC>(x[row] + col, row < rows);
    f64 mean = exact_block_sum<256>(threadIdx.x < count ? parts[threadIdx.x] : 0) / (f64(rows) * width);
    float scale = floored(LARGEST == 1 ? mean : 2 * mean / LARGEST);
    if (global_thread() == 0) scales[0] = scale;
    if (row < rows) store_codes(codes[row] + col, values, scale);
}

LAUNCH(256, 0)
