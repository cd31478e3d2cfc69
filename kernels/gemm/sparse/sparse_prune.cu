// Keeps the two largest magnitudes of each four neighbours: the earlier on a tie, and NaN as if it were infinite.
// A thread takes eight weights, and writes four values and one word of meta. The rows of w are aligned.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) sparse_prune(Matrix<T> values, Matrix<u16> meta, Matrix<T> w, int n, int k) {
    auto [row, col] = vector_of_thread<8>(k);
    wait_for_inputs();
    if (row >= n) return;

    Packed<T, 8> weights = load<8>(w[row] + col);
    auto size = [&](int i) { return fminf(fabsf(weights[i]), infinity()); };
    float kept[4];
    u32 places = 0;
    UNROLL for (int group = 0; group < 2; group++) {
        u32 first = 0, second = 0;
        float earlier = 0.f, later = 0.f;
        UNROLL for (int i = 0; i < 4; i++) {
            int above = 0, mine = 4 * group + i;
            UNROLL for (int j = 4 * group; j < 4 * group + 4; j++) above += j < mine ? size(j) >= size(mine) : size(j) > size(mine);
            if (above < 2) first = second, earlier = later, second = i, later = weights[mine];
        }
        kept[2 * group] = earlier, kept[2 * group + 1] = later;
        places |= (first | second << 2) << 8 * group;
    }
    store(values[row] + col / 2, kept);
    meta[row][col / 8] = places;
}

LAUNCH(256, 0)
