// scale = the largest size in one head of one token / LARGEST, and that head's codes.
// A block takes one head, `width` wide, and reads it twice. A thread takes VEC neighbours at a time.
#include "extras/bitnet/codes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
token_codes(Matrix<Code> codes, Vector<float> scales, Matrix<T> x, int heads, int width) {
    int row = blockIdx.x / heads, first = blockIdx.x % heads * width;
    wait_for_inputs();

    int largest = 0;  // sizes are ordered as their bits are, with NaN on top
    for (int col = threadIdx.x * VEC; col < width; col += THREADS * VEC) {
        auto values = load<VEC>(x[row] + first + col);
        UNROLL for (int i = 0; i < VEC; i++) largest = larger(largest, __float_as_uint(size_of(values[i])) & 0x7fffffff);
    }
    largest = block_reduce<THREADS>(largest, [](int a, int b) { return larger(a, b); });
    float scale = floored(__uint_as_float(largest) / LARGEST);
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;
    for (int col = threadIdx.x * VEC; col < width; col += THREADS * VEC)
        store_codes(codes[row] + first + col, load<VEC>(x[row] + first + col), scale);
}

LAUNCH(THREADS, 0)
