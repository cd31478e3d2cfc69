// The chunked scan under both of the Dragon's memories. For each head, with rho of ROWS x WIDTH:
//
//     y_t = r_t^T rho          rho = w rho + w^LAG k_t v_t^T
//
// Rho attention has r = k, one w and a LAG of 1. rwkv8 (BY_ROW) has a w for each row and a LAG of 0.
// w only ever appears as a power from 0 up, so it may be as small as it likes.
//
// Time is cut into chunks of 64 tokens, and rho_scores folds every decay and document edge into three operands:
//
//     y = reads rho + scores v           rho = across rho + writes^T v
//     dv = writes d_rho + scores^T dy    d_rho = across d_rho + reads^T dy
//
// So rho_walk (on the right) and rho_read (on the left) serve both directions.
// Constants: T, ALIGNED, HEADS, ROWS, WIDTH, BY_ROW. `value_step` is the columns from one head's v to the next's.
#pragma once
#define KEEP_ADDRESSES
#include "lib/positions.cuh"
#include "lib/tile.cuh"
#include "extras/rho/decay.cuh"

constexpr int ROW_TILES = ceil_div(ROWS, TILE), STRIPS = ceil_div(WIDTH, TILE), LAG = !BY_ROW;

// Written so that the compiler sees whole tiles where the sizes make them so.
template <int SIZE> inline int extent(int tile) { return SIZE % TILE ? SIZE - tile * TILE : TILE; }

// What becomes of a tile of rows of the state that enters a chunk.
struct alignas(16) Across {
    float share[TILE];
    int fresh;  // the chunk begins a document, so that state may hold anything
};

// Where the data of one chunk and head lie. Inputs end at the padding, and outputs at the end of the row.
struct Chunk {
    i64 index, first_token;
    int head, tokens, room;

    Chunk(int sequence, int i, int head, int length, int unpadded_length)
        : index((i64(sequence) * ceil_div(length, TILE) + i) * HEADS + head), first_token(i64(sequence) * length + i * TILE),
          head(head), tokens(larger(0, smaller(TILE, unpadded_length - i * TILE))), room(length - i * TILE) {}

    // `number` counts the chunks of the whole batch.
    static Chunk numbered(int number, int head, Vector<int> positions, int length) {
        int sequence = number / ceil_div(length, TILE);
        return {sequence, number % ceil_div(length, TILE), head, length, unpadded(positions + i64(sequence) * length, length)};
    }

    template <class E> Window<E> keys(Matrix<E> k, int tile, bool output = false) const {
        return window(k, first_token, head * ROWS + tile * TILE, output ? room : tokens, extent<ROWS>(tile));
    }

    Window<T> values(Matrix<T> v, int value_step, int strip, bool output = false) const {
        return window(v, first_token, head * value_step + strip * TILE, output ? room : tokens, extent<WIDTH>(strip));
    }

    // The rest are whole tiles, one after another.
    static Window<T> whole(Vector<T> tiles, i64 i) { return {tiles + i * TILE * TILE, TILE, TILE, TILE}; }
    Window<T> scores(Vector<T> all) const { return whole(all, index); }
    Window<T> operand(Vector<T> all, int tile) const { return whole(all, index * ROW_TILES + tile); }
    Window<T> state(Vector<T> all, int tile, int strip) const { return whole(all, (index * ROW_TILES + tile) * STRIPS + strip); }
    Across* across(Vector<Across> all, int tile) const { return all + (index * ROW_TILES + tile); }
};
