// Bags of a table's rows; mamba_rt/backends/interface/extras/bags.py has the rules. No index or offset, however wrong, leads outside an array.
#pragma once
#include "lib/common.cuh"

// The row that an index names, or `rows` if it is not live.
inline int row_of(i64 index, int rows, int padding) { return u64(index) < u64(rows) && index != padding ? int(index) : rows; }

// Where a bag starts among `count` indices. It ends where the next one starts.
template <class E> inline int start_of(int bag, Vector<E> offsets, int bags, int count) {
    i64 offset = bag < bags ? offsets[bag] : count;
    return offset < 0 ? 0 : offset > count ? count : int(offset);
}

// What one index gives to the gradient: the bag's gradient goes to the row.
struct alignas(8) Entry {
    int row, bag;
};
