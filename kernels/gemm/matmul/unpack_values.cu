// The reverse of pack_values.cu. Nibbles are signed if T is. A thread takes one byte.
#include "gemm/matmul/values.cuh"

extern "C" __global__ void __launch_bounds__(256) unpack_values(Matrix<T> out, Matrix<u8> packed, int rows, int width) {
    auto [row, col] = vector_of_thread<1>(width);
    wait_for_inputs();
    if (row >= rows) return;

    int byte = packed[row][col];
    Packed<T, PER_BYTE> values;
    UNROLL for (int i = 0; i < PER_BYTE; i++) {
        if constexpr (PER_BYTE == 4) values.items[i] = ((byte >> 2 * i & 3) == 2) - ((byte >> 2 * i & 3) == 0);
        else values.items[i] = PER_BYTE == 2 ? nibble<T>(byte >> 4 * i) : byte >> i & 1;
    }
    ((Packed<T, PER_BYTE>*)out[row])[col] = values;
}

LAUNCH(256, 0)
