// dq = the sum over a cell's reads and their edges of w slot dy, plus the sum over its writes of w d_slot v.
//
// ACROSS neighbouring lanes share ROWS rows of one head of one cell, and deal the columns out among themselves.
#include "extras/graph_memory/memory.cuh"

extern "C" __global__ void __launch_bounds__(256)
memory_backward_queries(Matrix<T> dq, Matrix<float> state, Matrix<T> dy, Vector<int> read_edges, Matrix<float> d_state,
                        Matrix<T> v, Vector<int> write_edges, Matrix<T> write_weights, Matrix<T> hub_weights, int cells,
                        int slots, int hubs, int all_cells) {
    auto [group, lane] = vector_of_thread<1>(ACROSS);
    i64 cell = group / (HEADS * ROW_GROUPS);
    int top = group % ROW_GROUPS * ROWS, head = group / ROW_GROUPS % HEADS, rows = LATENT % ROWS ? LATENT - top : ROWS;
    int first_col = lane * VEC;
    wait_for_inputs();

    float sum[ROWS] = {};
    auto add = [&](Matrix<float> from, const T* x, Vector<int> edges, int start, Weights weights) {
        i64 first_slot = i64(int(cell) / cells) * slots;
        for (int edge = edges[start], end = edges[start + 1]; edge < end; edge++) {
            int slot = edges[edge];
            const float* corner = from[first_slot + slot] + slot_row(head, top);
            float dots[ROWS] = {}, weight = weights(cell, slot);
            _Pragma("unroll 2") for (int left = 0; left < WIDTH; left += ACROSS * VEC) {
                int col = left + first_col;
                auto column = load<VEC>(x + col, col < WIDTH);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    auto row = load<VEC>(corner + r * WIDTH + col, r < rows && col < WIDTH);
                    UNROLL for (int i = 0; i < VEC; i++) dots[r] = fmaf(row[i], column[i], dots[r]);
                }
            }
            UNROLL for (int r = 0; r < ROWS; r++) sum[r] = fmaf(weight, dots[r], sum[r]);
        }
    };
    if (cell < all_cells) {  // the others stay for the shuffles
        int own = int(cell) % cells;
        NO_UNROLL for (int k = 0; k < READS; k++)
            add(state, dy[cell] + (k * HEADS + head) * WIDTH, read_edges, own * READS + k, {hub_weights, slots, hubs});
        add(d_state, v[cell] + head % VALUE_HEADS * WIDTH, write_edges, own, {write_weights, slots, hubs});
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        float total = warp_sum<ACROSS>(sum[r]);
        if (cell < all_cells && lane == r % ACROSS && r < rows) dq[cell][head * LATENT + top + r] = narrow<T>(total);
    }
}

LAUNCH(256, 0)
