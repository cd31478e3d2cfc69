// Norms on r, b and c: each is divided by its root mean square, and then perhaps multiplied by gains of its own.
// A block takes a token, and a warp one part.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 3 * 32;

struct Gains {
    Vector<float> r, b, c;
};

struct Part {
    int first, width;
    Vector<float> gains;

    Part(Gains all, int rank, int state)
        : first(warp_id() ? rank + (warp_id() - 1) * state : 0), width(warp_id() ? state : rank),
          gains(warp_id() == 0 ? all.r : warp_id() == 1 ? all.b : all.c) {}

    float gain(int col) const { return gains ? gains[col - first] : 1.f; }

    template <class Visit> void each(Visit visit) const {
        for (int col = first + lane_id(); col < first + width; col += 32) visit(col);
    }

    template <class Term> float mean(Term term) const {
        float sum = 0.f;
        each([&](int col) { sum += term(col); });
        return warp_sum(sum) / width;
    }

    float scale(const float* x, float eps) const {
        return rsqrtf(mean([&](int col) { return x[col] * x[col]; }) + eps);
    }
};
