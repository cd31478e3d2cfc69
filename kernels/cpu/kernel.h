// A kernel is a struct of its arguments, in the order of the launch, with a method `run(task)`. Tasks write apart from
// each other and may run on any thread, so no result depends on the number of threads.
#pragma once
#include "simd.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

#define KERNEL(name, ...) \
  EXPORT void name(const __VA_ARGS__* arguments, Int task) { arguments->run(task); }

// Any tensor. A vector is one row, and None has no data.
template <class T>
struct Matrix {
  T* data;
  Int stride;

  INLINE T* operator[](Int row) const { return data + row * stride; }
  INLINE explicit operator bool() const { return data; }
  INLINE T* at(Int row, Int column) const { return data ? (*this)[row] + column : nullptr; }
};
using Floats = Matrix<float>;
using Ints = Matrix<int>;

struct Carry {
  Floats initial, final;
};

struct Batch {
  Ints positions, slots;
  Int length;

  Int slot(Int sequence) const { return slots ? slots.data[sequence] : sequence; }

  // Those before the padding.
  Int tokens(Int sequence) const {
    Int count = length;
    while (count && positions[sequence][count - 1] < 0) count--;
    return count;
  }
};

// For kernels that treat each row alone. A task takes `per_task` of them.
struct Rows {
  Int count, width, per_task;

  Int first(Int task) const { return task * per_task; }
  Int end(Int task) const { return min(count, first(task + 1)); }
};

#define EACH_ROW(row) for (Int row = rows.first(task); row < rows.end(task); row++)
// `i` is a vector's first column, and `n` the columns from there on.
#define EACH_VECTOR(i, n, width) for (Int i = 0, n = (width); n > 0; i += LANES, n -= LANES)
