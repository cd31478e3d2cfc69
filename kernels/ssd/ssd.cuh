// The chunked scan (state space duality). For each head, with S of HEAD_DIM x STATE:
//
//     S_t = exp(a_t) S_{t-1} + weight_t x_t b_t^T          y_t = S_t c_t + skip x_t
//
// Time is cut into chunks of 64 tokens, counted from the start of the row. ssd_states walks the
// chunks in order and keeps S at each one's start; after that every chunk is independent.
//
// Constants: T, ALIGNED, HEADS, HEAD_DIM, GROUPS, STATE, RANK (see Decays::between), and SLICE, the tiles of the state's
// width that one launch covers. A strip is 64 channels of one head.
#pragma once
#include "lib/tile.cuh"
#include "ssd/decays.cuh"

static_assert(CHUNK == TILE);
constexpr int HEAD_STRIPS = ceil_div(HEAD_DIM, TILE), STRIPS = HEADS * HEAD_STRIPS, GROUP_STRIPS = STRIPS / GROUPS;
constexpr int STATE_TILES = ceil_div(STATE, TILE);

// Where one chunk's data lie. `index` counts the chunks of the whole batch.
struct Chunk {
    i64 index, first_token;
    int tokens;

    Chunk(i64 index, int length) : index(index) {
        int chunks = ceil_div(length, CHUNK), start = int(index) % chunks * CHUNK;
        first_token = i64(int(index) / chunks) * length + start;
        tokens = length - start;
    }

    Window<T> channels(Matrix<T> x, int strip) const {
        int offset = strip % HEAD_STRIPS * TILE;
        return window(x, first_token, strip / HEAD_STRIPS * HEAD_DIM + offset, tokens, HEAD_DIM % TILE ? HEAD_DIM - offset : TILE);
    }

    Window<T> keys(Matrix<T> b, int group, int tile) const {
        return window(b, first_token, group * STATE + tile * TILE, tokens, STATE % TILE ? STATE - tile * TILE : TILE);
    }

    Window<T> state(Vector<T> states, int strip, int tile) const {
        return {states + ((index * STRIPS + strip) * STATE_TILES + tile) * TILE * TILE, TILE, TILE, TILE};
    }

    const Decays* decays(Vector<Decays> all, int strip) const { return all + (index * HEADS + strip / HEAD_STRIPS); }
};
