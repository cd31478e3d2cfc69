// One head of one token, WIDTH wide. Heads are numbered along the rows, `heads` to each.
#pragma once
#include "layers/row.cuh"

struct Head {
    int number, heads;

    template <class E> E* of(Matrix<E> matrix) const { return matrix[number / heads] + number % heads * WIDTH; }

    // `plus` may be absent.
    Row sum(Matrix<In> x, Matrix<T> plus) const {
        Row total = Row::from(of(x)), added = Row::from(of(plus), bool(plus));
        each([&](int i) { total[i] += added[i]; });
        return total;
    }
};
