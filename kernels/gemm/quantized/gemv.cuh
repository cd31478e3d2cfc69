// The product for a lone token, at the speed of reading the weights. A block takes PANELS panels of GROUPS records,
// and deals the records out to its warps. Each warp has STAGES of them on their way before the token exists.
#pragma once
#include "gemm/quantized/record.cuh"

constexpr int WARPS = 8, COLS = PANELS * PANEL;

struct Product {
    Record rings[WARPS][STAGES];
    alignas(16) T x[GROUPS * GROUP];
    float shares[PANELS * GROUPS][PANEL];

    static const Record* records(Vector<Record> w) { return w + i64(blockIdx.x) * PANELS * GROUPS; }
    static int count(int n) { return smaller(PANELS, ceil_div(n, PANEL) - blockIdx.x * PANELS) * GROUPS; }

    void refill(int stage, int index, Vector<Record> w, int n) {
        if (index < count(n)) fetch<32>(rings[warp_id()][stage], records(w)[index]);
        commit_copies();
    }

    // As much again as the rings hold goes as far as L2.
    void start(Vector<Record> w, int n) {
        NO_UNROLL for (int stage = 0; stage < STAGES; stage++) refill(stage, stage * WARPS + warp_id(), w, n);
        int end = smaller(count(n), 2 * WARPS * STAGES) * sizeof(Record);
        NO_UNROLL for (int byte = sizeof rings + 64 * threadIdx.x; byte < end; byte += 64 * 32 * WARPS)
            prefetch(reinterpret_cast<const u8*>(records(w)) + byte);
    }

    // Once the block has written x. Gives each of the first COLS threads its output.
    float finish(Vector<Record> w, int n) {
        __syncthreads();
        NO_UNROLL for (int index = warp_id(), stage = 0; index < count(n); index += WARPS, stage = (stage + 1) % STAGES) {
            wait_copies<STAGES - 1>();
            __syncwarp();
            float own[1][8];
            multiply(own, rings[warp_id()][stage], x + index % GROUPS * GROUP, 0);
            UNROLL for (int row = 0; row < 4; row++)
                if (lane_id() % 4 == 0) shares[index][lane_id() / 4 + 8 * row] = own[0][2 * row];
            __syncwarp();
            refill(stage, index + WARPS * STAGES, w, n);
        }
        __syncthreads();
        float sum = 0.f;
        if (warp_id() * GROUPS < count(n)) {
            UNROLL for (int group = 0; group < GROUPS; group++) sum += shares[warp_id() * GROUPS + group][lane_id()];
        }
        return sum;
    }
};
