// d_table[tokens[row]] += d[row]. `order` lists the rows sorted by token; the threads at a token's
// first entry add up all of its rows in that order, so no two threads write one place.
#include "lib/common.cuh"

constexpr int AHEAD = 8;  // rows in flight

extern "C" __global__ void __launch_bounds__(256)
embed_backward(Matrix<float> d_table, Matrix<float> d, Vector<int> tokens, Vector<int> order, int rows, int width) {
    auto [first, col] = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (first >= rows) return;
    int token = tokens[order[first]];
    if (first > 0 && tokens[order[first - 1]] == token) return;

    int end = first + 1;  // found by doubling the stride, then halving it
    auto same = [&](int entry) { return entry < rows && tokens[order[entry]] == token; };
    int stride = 1;
    for (; same(end + stride - 1); stride *= 2) end += stride;
    for (stride /= 2; stride > 0; stride /= 2) end += same(end + stride - 1) ? stride : 0;

    auto before = load<VEC>(d_table[token] + col);
    float sum[VEC] = {};
    for (int entry = first; entry < end; entry += AHEAD) {
        Packed<float, VEC> terms[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) terms[j] = load<VEC>(d[order[smaller(entry + j, end - 1)]] + col, entry + j < end);
        UNROLL for (int j = 0; j < AHEAD; j++)
            UNROLL for (int i = 0; i < VEC; i++) sum[i] += terms[j][i];
    }
    UNROLL for (int i = 0; i < VEC; i++) sum[i] += before[i];
    store(d_table[token] + col, sum);
}

LAUNCH(256, 0)
