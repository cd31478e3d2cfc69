// A matrix argument whose stride is known, so that the offsets of a thread's rows need no registers or arithmetic.
#pragma once
#include "lib/common.cuh"

template <class E, int STRIDE> struct Rows {
    E* data;
    i64 unused_stride;

    E* operator[](i64 row) const { return data + row * STRIDE; }
    operator Matrix<E>() const { return {data, STRIDE}; }
};
