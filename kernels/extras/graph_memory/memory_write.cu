// out = decay slot + the sum over the slot's edges of w q x^T. With x = dy, on the reads' edges, it is also the backward pass.
//
// A thread holds ROWS x VEC elements of one job's sum. A slot with many edges, such as a hub, takes two launches: one
// without a state, whose jobs are pieces of its list, and one that adds those up.
#include "extras/graph_memory/memory.cuh"

struct Job {
    int slot, first_edge, end_edge, first_piece, end_piece;
};

extern "C" __global__ void __launch_bounds__(256)
memory_write(Matrix<float> out, Matrix<float> state, Vector<float> decays, float decay, int rows_per_decay,
             Matrix<float> pieces, Matrix<T> q, Matrix<T> x, Vector<Job> jobs, Vector<int> edges, Matrix<T> hub_weights,
             int cells, int slots, int hubs, int batch, int job_count, int piece_count) {
    auto [group, col] = vector_of_thread<VEC>(WIDTH);
    i64 out_row = group / (HEADS * ROW_GROUPS);
    int top = group % ROW_GROUPS * ROWS, head = group / ROW_GROUPS % HEADS, rows = LATENT % ROWS ? LATENT - top : ROWS;
    wait_for_inputs();
    if (out_row >= i64(batch) * job_count) return;

    i64 item = u32(out_row) / job_count;
    Job job = jobs[u32(out_row) % job_count];
    Weights weights(hub_weights, slots, hubs);
    int corner = slot_row(head, top) + col;
    float sum[ROWS][VEC];
    UNROLL for (int r = 0; r < ROWS; r++) {
        auto before = load<VEC>(state[item * slots + job.slot] + corner + r * WIDTH, state && r < rows);
        float factor = decays && r < rows ? decays[(head * LATENT + top + r) / rows_per_decay] : decay;
        UNROLL for (int i = 0; i < VEC; i++) sum[r][i] = factor * before[i];
    }
    _Pragma("unroll 2") for (int piece = job.first_piece; piece < job.end_piece; piece++) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            auto part = load<VEC>(pieces[item * piece_count + piece] + corner + r * WIDTH, r < rows);
            UNROLL for (int i = 0; i < VEC; i++) sum[r][i] += part[i];
        }
    }
    _Pragma("unroll 4") for (int edge = job.first_edge; edge < job.end_edge; edge++) {
        u32 reader = edges[edge];
        i64 cell = item * cells + reader / READS;
        float weight = weights(cell, job.slot);
        auto values = load<VEC>(x[cell] + (reader % READS * X_HEADS + head % X_HEADS) * WIDTH + col);
        UNROLL for (int r = 0; r < ROWS; r++) {
            float factor = weight * load<1>(q[cell] + head * LATENT + top + r, r < rows)[0];
            UNROLL for (int i = 0; i < VEC; i++) sum[r][i] = fmaf(factor, values[i], sum[r][i]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        if (r < rows) store(out[out_row] + corner + r * WIDTH, sum[r]);
}

LAUNCH(256, 0)
