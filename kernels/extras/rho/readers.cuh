// What rwkv8 reads rho with, by a warp for each token and head. Constants: T, HEADS, ROWS.
//
//     r = a / (n + eps)          a = q / (sum(q) + eps)
#pragma once
#include "extras/rho/decay.cuh"

constexpr int THREADS = 256;

struct Reader {
    i64 token = global_thread() / 32 / HEADS;
    int head = global_thread() / 32 % HEADS;

    // Visits this lane's columns.
    template <class Visit> void each(Visit visit) const {
        _Pragma("unroll 8") for (int row = lane_id(); row < ROWS; row += 32) visit(head * ROWS + row);
    }

    template <class Term> float sum(Term term) const {
        float total = 0.f;
        each([&](int col) { total += term(col); });
        return warp_sum(total);
    }

    // a / q
    float scale(Matrix<T> q) const {
        return 1.f / (sum([&](int col) { return widen(q[token][col]); }) + EPSILON);
    }
};
