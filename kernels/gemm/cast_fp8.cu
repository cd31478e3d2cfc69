// Casts a matrix to e4m3 for gemm_fp8.cu: as it is (STRAIGHT), transposed (TURNED), or both.
// A block takes a tile of 128 x 128, and a thread a square of 8 x 8.
// Each result has a scale for each row of a tile, or one for the whole tile; its scales have a row for each tile along K.
// The matrix is of T, or else the codes of an earlier cast by row, with their `x_scales`.
#include "gemm/fp8_codes.cuh"

enum { ABSENT, BY_ROW, BY_TILE };
constexpr int SIDE = FP8_BLOCK, SQUARES = SIDE / 8;

// Only its first `rows` rows exist.
template <class E>
inline void read_square(Packed<T, 8> (&square)[8], Matrix<E> x, const float* scales, int top, int left, int rows) {
    if constexpr (is_same<E, T>) {
        UNROLL for (int i = 0; i < 8; i++) square[i] = load<8>(x[top + i] + left, i < rows);
    } else {
        Codes codes[8] = {};
        float scale[8];
        UNROLL for (int i = 0; i < 8; i++) {
            if (i < rows) codes[i] = *(const Codes*)(x[top + i] + left);
            scale[i] = load<1>(scales + top + i, i < rows)[0];
        }
        UNROLL for (int i = 0; i < 8; i++) square[i] = decode(codes[i], scale[i]);
    }
}

extern "C" __global__ void __launch_bounds__(256, 3)
cast_fp8(Matrix<u8> straight, Matrix<float> straight_scales, Matrix<u8> turned, Matrix<float> turned_scales, Matrix<In> x,
         Matrix<float> x_scales, int rows, int cols) {
    __shared__ Packed<T, 8> parts[SQUARES][SQUARES];
    __shared__ float of_column[SIDE];
    __shared__ Codes staged[SIDE][SQUARES];
    int tile_row = blockIdx.x / ceil_div(cols, SIDE), tile_col = blockIdx.x % ceil_div(cols, SIDE);
    int down = threadIdx.x / SQUARES, across = threadIdx.x % SQUARES;
    int top = tile_row * SIDE + 8 * down, left = tile_col * SIDE + 8 * across;
    wait_for_inputs();

    Packed<T, 8> square[8];
    read_square(square, x, x_scales[tile_col], top, left, left < cols ? rows - top : 0);
    Packed<T, 8> in_column = {};  // magnitudes compare as whole numbers, two at a time
    float in_row[8], in_tile = 0.f;
    UNROLL for (int i = 0; i < 8; i++) {
        u32 largest = 0;
        UNROLL for (int j = 0; j < 4; j++) {
            u32 sizes = square[i].words[j] & 0x7fff7fff;
            largest = __vmaxu2(largest, sizes), in_column.words[j] = __vmaxu2(in_column.words[j], sizes);
        }
        in_row[i] = fmaxf(unpack<T>(largest, 0), unpack<T>(largest, 1));
    }
    if constexpr (STRAIGHT == BY_TILE || TURNED == BY_TILE) {
        UNROLL for (int i = 0; i < 8; i++) in_tile = fmaxf(in_tile, in_row[i]);
        in_tile = block_max<256>(in_tile);
    }

    if constexpr (STRAIGHT != ABSENT) {
        UNROLL for (int i = 0; i < 8; i++) {
            Scale scale = STRAIGHT == BY_TILE ? Scale(in_tile) : scale_of_lanes(in_row[i]);
            if (top + i >= rows) continue;
            *(Codes*)(straight[top + i] + left) = encode(scale, [&](int j) { return square[i][j]; });
            if (STRAIGHT == BY_ROW && across == 0) straight_scales[tile_col][top + i] = scale.value();
        }
        if (STRAIGHT == BY_TILE && threadIdx.x == 0) straight_scales[tile_col][tile_row] = Scale(in_tile).value();
    }

    if constexpr (TURNED == BY_ROW) {
        parts[down][across] = in_column;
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
