// Copies a batch of matrices of type In, with any strides, to rows of T that a product can read, padded with zeros.
// A thread makes 32 bytes. Neighbouring threads go `down` the rows if that is the way the source lies.
//
// In has PER_BYTE values to a byte, which are neighbours in a row, or in a column if ACROSS_ROWS. Nibbles become bytes.
// Eight bits become two bytes, of which byte FLIPPED is inverted: as (a, ~a) meets (~b, b), the common bits are a ^ b.
#include "gemm/matmul/values.cuh"

constexpr int COUNT = 32 / sizeof(T);

struct Strides {
    i64 slot, row, col;
};

template <class Source> inline T element(const Source* matrix, Strides strides, int row, int col) {
    auto at = [&](int r, int c) { return matrix[r * strides.row + c * strides.col]; };
    if constexpr (PER_BYTE == 2 && is_whole<Source>) {
        return nibble<Source>(ACROSS_ROWS ? at(row / 2, col) >> row % 2 * 4 : at(row, col / 2) >> col % 2 * 4);
    } else if constexpr (PER_BYTE == 8 && is_whole<Source>) {
        int bits = ACROSS_ROWS ? 0 : at(row, col / 2);
        UNROLL for (int i = 0; i < 8 * ACROSS_ROWS; i++) bits |= (at(row / 8, col / 2 * 8 + i) >> row % 8 & 1) << i;
        return Source(col % 2 == FLIPPED ? ~bits : bits);
    } else if constexpr (is_fp8<Source>) {
        return narrow<T>(value_of(at(row, col)));
    } else {
        return at(row, col);
    }
}

extern "C" __global__ void __launch_bounds__(256)
matmul_operand(Matrix<T> out, Vector<In> source, Strides strides, int slots, int rows, int cols, int down) {
    int pieces = ceil_div(cols, COUNT), inner = down ? rows : pieces, outer = down ? pieces : rows;
    i64 line = global_thread() / inner, slot = line / outer;
    int fast = global_thread() - line * inner, slow = line - slot * outer;
    int row = down ? fast : slow, first = (down ? slow : fast) * COUNT;
    wait_for_inputs();
    if (slot >= slots) return;

    // The last value stands in beyond the edge, so that no branch separates the loads.
    Packed<T, COUNT, false> piece;
    UNROLL for (int i = 0; i < COUNT; i++) piece.items[i] = element(source + slot * strides.slot, strides, row, smaller(first + i, cols - 1));
    T* target = out[slot * rows + row] + first;
    *(decltype(piece)*)target = piece;
    NO_UNROLL for (int i = cols - first; i < COUNT; i++) target[i] = T{};
}

LAUNCH(256, 0)
