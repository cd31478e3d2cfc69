// Packs each PER_BYTE neighbours of a row into a byte, the first in its lowest bits. A thread makes one byte.
// A nibble is clamped to its range, which is signed if Nibble is. A bit says whether the value is above 0.
// Two bits hold its sign + 1.
#include "gemm/matmul/values.cuh"

extern "C" __global__ void __launch_bounds__(256) pack_values(Matrix<u8> out, Matrix<T> values, int rows, int width) {
    auto [row, col] = vector_of_thread<1>(width);
    wait_for_inputs();
    if (row >= rows) return;

    u32 byte = 0;
    UNROLL for (int i = 0; i < PER_BYTE; i++) {
        T value = values[row][col * PER_BYTE + i];
        if constexpr (PER_BYTE == 4) byte |= (value > 0) + (value >= 0) << 2 * i;
        else byte |= PER_BYTE == 2 ? round_whole<Nibble, 4>(value) << 4 * i : u32(value > 0) << i;
    }
    out[row][col] = byte;
}

LAUNCH(256, 0)
