// Falcon-Mamba's norms: r, b and c are each divided by their root mean square. A block takes a token, and a warp one part.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 3 * 32;

struct Part {
    int first, width;

    Part(int rank, int state) : first(warp_id() ? rank + (warp_id() - 1) * state : 0), width(warp_id() ? state : rank) {}

    template <class Visit> void each(Visit visit) const {
        for (int col = first + lane_id(); col < first + width; col += 32) visit(col);
    }

    template <class E> float mean_product(const E* a, const float* b) const {
        float sum = 0.f;
        each([&](int col) { sum = fmaf(widen(a[col]), b[col], sum); });
        return warp_sum(sum) / width;
    }

    float scale(const float* x, float eps) const { return rsqrtf(mean_product(x, x) + eps); }
};
