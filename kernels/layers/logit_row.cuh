// One row of logits as a draw sees it: after the repetition penalty, the offsets and the mask. A block walks it.
#pragma once
#include "lib/common.cuh"

struct Row {
    const float* logits;
    int size;
    const u8* seen;  // this and the next two are null if the row has no use for them
    const float* offsets;
    const u32* mask;
    float penalty;

    bool is_steered() const { return seen || offsets || mask; }

    // Fills values[j] for the id first + j * THREADS, or with -infinity beyond the row.
    template <int N> void read(float (&values)[N], int first) const {
        int left = size - first;
        auto each = [&](auto visit) {
            UNROLL for (int j = 0; j < N; j++)
                if (j * THREADS < left) visit(values[j], j * THREADS);
        };
        UNROLL for (float& value : values) value = -infinity();
        each([own = logits + first](float& value, int at) { value = own[at]; });
        if (!is_steered()) return;
        if (seen) {
            float shrink = fast_reciprocal(penalty), stretch = penalty;
            each([=, own = seen + first](float& value, int at) { value *= !own[at] ? 1.f : value > 0.f ? shrink : stretch; });
        }
        if (offsets) each([own = offsets + first](float& value, int at) { value += own[at]; });
        if (mask) each([=, own = mask + first / 32](float& value, int at) { value = own[at / 32] >> first % 32 & 1 ? value : -infinity(); });
    }

    float steered(int id) const {
        float value[1];
        read(value, id);
        return value[0];
    }
};

// Calls visit(id, logit) for every THREADS-th id from this thread's, in order, and perhaps with -infinity beyond the row.
template <class Visit> inline void each_logit(Row row, Visit visit) {
    constexpr int AHEAD = 10;
    NO_UNROLL for (int first = threadIdx.x; first < row.size; first += AHEAD * THREADS) {
        float logits[AHEAD];
        row.read(logits, first);
        UNROLL for (int j = 0; j < AHEAD; j++) visit(first + j * THREADS, logits[j]);
    }
}

// The same in fewer loads, for work that does not care which thread has which ids.
template <class Visit> inline void each_logit_quickly(Row row, Visit visit) {
    if (row.is_steered()) return each_logit(row, visit);
    constexpr int AHEAD = 5;
    int whole = row.size / VEC * VEC, last = whole + threadIdx.x;
    float odd = last < row.size ? row.logits[last] : -infinity();
    NO_UNROLL for (int first = VEC * threadIdx.x; first < whole; first += AHEAD * VEC * THREADS) {
        auto start = [&](int j) { return first + j * VEC * THREADS; };
        Packed<float, VEC> logits[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) logits[j] = load<VEC>(row.logits + start(j), start(j) < whole);
        UNROLL for (int j = 0; j < AHEAD; j++) {
            if (start(j) >= whole) break;
            UNROLL for (int i = 0; i < VEC; i++) visit(start(j) + i, logits[j][i]);
        }
    }
    visit(last, odd);
}
