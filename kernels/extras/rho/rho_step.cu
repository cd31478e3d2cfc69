// One token of each sequence, by the recurrence of rho.cuh. A block has ACROSS x VEC columns of one head's state, and
// a thread VEC of them in every DOWN-th row. The states may be absent, or the same tensor.
// Constants: T, VEC, HEADS, ROWS, WIDTH, BY_ROW.
#include "extras/rho/decay.cuh"

constexpr int THREADS = 256, ACROSS = 8, DOWN = THREADS / ACROSS, COLUMNS = ACROSS * VEC, STRIPS = ceil_div(WIDTH, COLUMNS);
constexpr int AHEAD = smaller(8, ceil_div(ROWS, DOWN));  // rows that a thread loads before it stores any

extern "C" __global__ void __launch_bounds__(THREADS)
rho_step(Matrix<T> y, Matrix<float> final, Matrix<float> initial, Matrix<T> r, Matrix<T> k, Matrix<T> v, Vector<float> decay,
         Vector<int> positions, Vector<int> slots, int value_step) {
    __shared__ float sums[DOWN][COLUMNS];
    int first_col = blockIdx.x % STRIPS * COLUMNS, head = blockIdx.x / STRIPS % HEADS, sequence = blockIdx.x / STRIPS / HEADS;
    int top = threadIdx.x / ACROSS, place = threadIdx.x % ACROSS * VEC, col = first_col + place;
    wait_for_inputs();

    int position = positions[sequence], slot = slot_of(slots, sequence);
    auto offset = [&](int row) { return i64(head * ROWS + row) * WIDTH + col; };
    float value[VEC], sum[VEC] = {};
    UNROLL for (int i = 0; i < VEC; i++)
        value[i] = col < WIDTH && position >= 0 ? widen(v[sequence][head * value_step + col + i]) : 0.f;
    NO_UNROLL for (int first = top; first < ROWS && col < WIDTH; first += AHEAD * DOWN) {
        Packed<float, VEC> before[AHEAD];
        float reader[AHEAD], key[AHEAD], w[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            int row = first + j * DOWN;
            bool live = row < ROWS && position >= 0;
            before[j] = load<VEC>(initial[slot] + offset(row), row < ROWS && initial && position != 0);
            reader[j] = live ? widen(r[sequence][head * ROWS + row]) : 0.f;
            key[j] = live ? widen(k[sequence][head * ROWS + row]) : 0.f;
            w[j] = live ? decay_of<BY_ROW>(decay, head, row, ROWS) : 1.f;
        }
        UNROLL for (int j = 0; j < AHEAD; j++) {
            float after[VEC];
            UNROLL for (int i = 0; i < VEC; i++) {
                sum[i] = fmaf(reader[j], before[j][i], sum[i]);
                after[i] = fmaf(w[j], before[j][i], (BY_ROW ? key[j] : w[j] * key[j]) * value[i]);
            }
            if (final && first + j * DOWN < ROWS) store(final[slot] + offset(first + j * DOWN), after);
        }
    }

    UNROLL for (int i = 0; i < VEC; i++) sums[top][place + i] = sum[i];
    __syncthreads();
    if (threadIdx.x >= smaller(COLUMNS, WIDTH - first_col)) return;
    float total = 0.f;
    UNROLL for (int i = 0; i < DOWN; i++) total += sums[i][threadIdx.x];
    y[sequence][head * WIDTH + first_col + threadIdx.x] = narrow<T>(total);
}

LAUNCH(THREADS, 0)
