// Casts a matrix to e4m3 for gemm_fp8.cu: as it is (STRAIGHT), transposed (TURNED), or both.
// A block takes a tile of 128 x 128, and a thread a square of 8 x 8. Codes are padded with zeros to whole tiles along K.
// Each result has a scale for each row of a tile, or one for the whole tile; its scales have a row for each tile along K.
#include "lib/bytes.cuh"
#include "lib/common.cuh"

enum { ABSENT, BY_ROW, BY_TILE };
constexpr int SIDE = 128, SQUARES = SIDE / 8;

// A power of two that brings the largest magnitude into [128, 256).
struct Scale {
    u32 exponent;

    explicit Scale(float largest) : exponent(larger(__float_as_uint(largest) >> 23, 8) - 7) {}

    float value() const { return __uint_as_float(exponent << 23); }
    float inverse() const { return __uint_as_float(254 - exponent << 23); }
};

struct alignas(8) Codes {
    u32 words[2];
};

template <class At> inline Codes encode(Scale scale, At at) {
    auto pair = [&](int i) { return u32(pack_fp8<e4m3>(at(i) * scale.inverse(), at(i + 1) * scale.inverse())); };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

extern "C" __global__ void __launch_bounds__(256)
cast_fp8(Matrix<u8> straight, Matrix<float> straight_scales, Matrix<u8> turned, Matrix<float> turned_scales, Matrix<T> x,
         int rows, int cols) {
    __shared__ Packed<float, 8> parts[SQUARES][SQUARES];
    __shared__ float of_column[SIDE];
    __shared__ Codes staged[SIDE][SQUARES];
    int tile_row = blockIdx.x / ceil_div(cols, SIDE), tile_col = blockIdx.x % ceil_div(cols, SIDE);
    int down = threadIdx.x / SQUARES, across = threadIdx.x % SQUARES;
    int top = tile_row * SIDE + 8 * down, left = tile_col * SIDE + 8 * across;
    wait_for_inputs();

    Packed<T, 8> square[8];
    UNROLL for (int i = 0; i < 8; i++) square[i] = load<8>(x[top + i] + left, top + i < rows && left < cols);
    float in_row[8] = {}, in_column[8] = {}, in_tile = 0.f;
    UNROLL for (int i = 0; i < 64; i++) {
        float size = fabsf(square[i / 8][i % 8]);
        in_row[i / 8] = fmaxf(in_row[i / 8], size), in_column[i % 8] = fmaxf(in_column[i % 8], size);
    }
    if constexpr (STRAIGHT == BY_TILE || TURNED == BY_TILE) {
        UNROLL for (int i = 0; i < 8; i++) in_tile = fmaxf(in_tile, in_row[i]);
        in_tile = block_max<256>(in_tile);
    }

    if constexpr (STRAIGHT != ABSENT) {
        UNROLL for (int i = 0; i < 8; i++) {
            Scale scale(STRAIGHT == BY_TILE ? in_tile : warp_reduce<SQUARES>(in_row[i], [](float a, float b) { return fmaxf(a, b); }));
            if (top + i >= rows) continue;
            *(Codes*)(straight[top + i] + left) = encode(scale, [&](int j) { return square[i][j]; });
            if (STRAIGHT == BY_ROW && across == 0) straight_scales[tile_col][top + i] = scale.value();
        }
        if (STRAIGHT == BY_TILE && threadIdx.x == 0) straight_scales[tile_col][tile_row] = Scale(in_tile).value();
    }

    if constexpr (TURNED == BY_ROW) {
        parts[down][across].set(in_column);
        __syncthreads();
        if (int col = threadIdx.x; col < SIDE) {
            float largest = 0.f;
            UNROLL for (int part = 0; part < SQUARES; part++) largest = fmaxf(largest, parts[part][col / 8][col % 8]);
            of_column[col] = largest;
            if (tile_col * SIDE + col < cols) turned_scales[tile_row][tile_col * SIDE + col] = Scale(largest).value();
        }
        __syncthreads();
    }
    if constexpr (TURNED != ABSENT) {
        if (TURNED == BY_TILE && threadIdx.x == 0) turned_scales[tile_row][tile_col] = Scale(in_tile).value();
        UNROLL for (int j = 0; j < 8; j++) {  // the xor spreads a warp over the banks
            Scale scale(TURNED == BY_TILE ? in_tile : of_column[8 * across + j]);
            staged[8 * across + j][down ^ across] = encode(scale, [&](int i) { return square[i][j]; });
        }
        __syncthreads();
        UNROLL for (int j = 0; j < 8; j++) {
            int col = tile_col * SIDE + 8 * down + j;
            if (col < cols) *(Codes*)(turned[col] + tile_row * SIDE + 8 * across) = staged[8 * down + j][across ^ down];
        }
    }
}

LAUNCH(256, 0)
