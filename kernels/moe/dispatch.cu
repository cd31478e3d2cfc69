// Copies to each row its token of x, and zeros to the rows that only fill up a tile. A warp takes a row.
// Given `weights`, it is the backward pass of combine: the copies are weighted, and d_weight = x . outputs.
#include "lib/common.cuh"

constexpr int THREADS = 128, AHEAD = 4;  // loads in flight

extern "C" __global__ void __launch_bounds__(THREADS)
dispatch(Matrix<T> rows, Vector<float> d_weights, Matrix<T> x, Matrix<T> outputs, Vector<float> weights, Vector<int> choice_of_row,
         Vector<int> used_rows, int top_k, int width) {
    i64 row = global_thread() / 32;
    wait_for_inputs();
    if (row >= used_rows[0]) return;

    int choice = choice_of_row[row];
    float weight = weights && choice >= 0 ? weights[choice] : 1.f, dot = 0.f;
    NO_UNROLL for (int first = lane_id() * VEC; first < width; first += AHEAD * 32 * VEC) {
        Packed<T, VEC> own[AHEAD], others[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            int col = first + j * 32 * VEC;
            own[j] = load<VEC>(x[choice / top_k] + col, col < width && choice >= 0);
            others[j] = load<VEC>(outputs[row] + col, col < width && outputs);
        }
        UNROLL for (int j = 0; j < AHEAD; j++) {
            float result[VEC];
            UNROLL for (int i = 0; i < VEC; i++) result[i] = own[j][i] * weight, dot = fmaf(own[j][i], others[j][i], dot);
            if (first + j * 32 * VEC < width) store(rows[row] + first + j * 32 * VEC, result);
        }
    }
    if (!d_weights || choice < 0) return;
    dot = warp_sum(dot);
    if (lane_id() == 0) d_weights[choice] = dot;
}

LAUNCH(THREADS, 0)
