// Fills a dense array (batch, cols, rows) from one of (batch, rows, cols) with any strides. T is an unsigned integer.
// A block takes a tile through shared memory. A thread moves VEC neighbours at once on both sides, so a VEC above 1
// promises that the input's columns are neighbours, and that every vector is whole and aligned.
#include "lib/common.cuh"

constexpr int THREADS = 256, TILE = 64, ACROSS = TILE / VEC, DOWN = THREADS / ACROSS, PASSES = TILE / DOWN;

struct Strides {
    i64 batch, row, col;
};

struct alignas(VEC * sizeof(T)) Neighbours {
    T items[VEC];
};

extern "C" __global__ void __launch_bounds__(THREADS)
transpose(Vector<T> out, Vector<T> array, Strides strides, int rows, int cols) {
    __shared__ T tile[TILE][TILE + 4 / sizeof(T)];  // padded by a word, so that a column lies in many banks
    int wide = ceil_div(cols, TILE), tall = ceil_div(rows, TILE);
    int left = blockIdx.x % wide * TILE, top = blockIdx.x / wide % tall * TILE;
    i64 batch = blockIdx.x / wide / tall;
    int along = threadIdx.x % ACROSS * VEC, first = threadIdx.x / ACROSS;
    wait_for_inputs();

    Neighbours values[PASSES] = {};
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        int row = top + first + pass * DOWN, col = left + along;
        const T* from = array + (batch * strides.batch + row * strides.row + col * strides.col);
        if (row < rows && col < cols) values[pass] = *reinterpret_cast<const Neighbours*>(from);
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        UNROLL for (int i = 0; i < VEC; i++) tile[first + pass * DOWN][along + i] = values[pass].items[i];
    }
    __syncthreads();

    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        int row = top + along, col = left + first + pass * DOWN;
        Neighbours turned;
        UNROLL for (int i = 0; i < VEC; i++) turned.items[i] = tile[along + i][first + pass * DOWN];
        if (row < rows && col < cols) *reinterpret_cast<Neighbours*>(out + ((batch * cols + col) * rows + row)) = turned;
    }
}

LAUNCH(THREADS, 0)
