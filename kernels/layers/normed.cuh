// Where a norm's result goes: to a matrix of T, and with FP8 also to the codes and scales that cast_fp8.cu would make
// of that. The matrix may then be absent.
#pragma once
#include "gemm/fp8_codes.cuh"
#include "layers/row.cuh"

static_assert(!FP8 || VEC == 8);

// The row starts at column `first`.
inline void write_normed(Row x, Matrix<T> out, Matrix<u8> codes, Matrix<float> scales, i64 row, int first) {
    if (!FP8 || out) x.to(out[row] + first);
    UNROLL for (int piece = 0; FP8 && piece < PIECES; piece++) {
        Packed<T, VEC> rounded;
        rounded.set(&x[piece * VEC]);
        float largest = 0.f;
        UNROLL for (int i = 0; i < VEC; i++) largest = fmaxf(largest, fabsf(rounded[i]));
        Scale scale = scale_of_lanes(largest);
        if (Row::column(piece) >= ceil_div(WIDTH, FP8_BLOCK) * FP8_BLOCK) continue;
        int col = first + Row::column(piece);
        *(Codes*)(codes[row] + col) = encode(scale, [&](int i) { return rounded[i]; });
        if (col % FP8_BLOCK == 0) scales[col / FP8_BLOCK][row] = scale.value();
    }
}
