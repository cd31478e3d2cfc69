// The chunked scan (state space duality). For each head, with S of HEAD_DIM x STATE:
//
//     S_t = exp(a_t) S_{t-1} + weight_t x_t b_t^T          y_t = S_t c_t + skip x_t
//
// Time is cut into chunks of 64 tokens, counted from the start of the row. The forward pass walks them in
// order and keeps S at each one's start. Backward, a walk gives dS at each one's end, and then every
// chunk is independent.
//
// Constants: T, ALIGNED, HEADS, HEAD_DIM, GROUPS, STATE, and SLICE, the tiles of the state's
// width that one launch covers. A strip is 64 channels of one head.
#pragma once
#include "lib/tile.cuh"
#include "ssd/decays.cuh"
#include "ssd/packed.cuh"

static_assert(CHUNK == TILE);
constexpr int HEAD_STRIPS = ceil_div(HEAD_DIM, TILE), STRIPS = HEADS * HEAD_STRIPS, GROUP_STRIPS = STRIPS / GROUPS;
constexpr int STATE_TILES = ceil_div(STATE, TILE);

// Written so that the compiler sees whole tiles where the sizes make them so.
inline int strip_width(int strip) { return HEAD_DIM % TILE ? smaller(TILE, HEAD_DIM - strip % HEAD_STRIPS * TILE) : TILE; }
inline int tile_width(int tile) { return STATE % TILE ? STATE - tile * TILE : TILE; }
inline int first_channel(int strip) { return strip / HEAD_STRIPS * HEAD_DIM + strip % HEAD_STRIPS * TILE; }

// A tile of the state that passes hand on, or of its gradient.
inline Window<float> carried(Matrix<float> state, int slot, int strip, int tile) {
    return {state[slot] + i64(first_channel(strip)) * STATE + tile * TILE, STATE, strip_width(strip), tile_width(tile)};
}

// Inference keeps the state packed instead, head after head. A warp has no band where a strip is too narrow for it.
constexpr int HEAD_BANDS = ceil_div(HEAD_DIM, BAND);
inline int first_band(int strip) { return strip / HEAD_STRIPS * HEAD_BANDS + strip % HEAD_STRIPS * TILE_BANDS; }
inline bool has_band(int strip) { return HEAD_DIM % TILE == 0 || first_row() < strip_width(strip); }

inline PackedState packed(Matrix<float> state, int slot, int strip, int tile) {
    return {state[slot] + ((first_band(strip) + own_band()) * STATE_TILES + tile) * PackedState::FLOATS};
}

template <bool IS_PACKED> inline Tile load_carried(Matrix<float> state, int slot, int strip, int tile) {
    Tile values = {};
    if (!IS_PACKED) add(values, carried(state, slot, strip, tile));
    else if (has_band(strip)) values = packed(state, slot, strip, tile).read();
    return values;
}

template <bool IS_PACKED> inline void store_carried(Matrix<float> state, int slot, int strip, int tile, const Tile& values) {
    if (!IS_PACKED) store(carried(state, slot, strip, tile), values);
    else if (has_band(strip)) packed(state, slot, strip, tile).write(values);
}

// What a chunk's inputs, with a column for each token, leave in the state at its end.
inline Left decays_to_end(const Left& inputs, const Decays& decays) {
    return make_left([&](Place at) { return inputs[at] * (decays.weight[at.col] * decays.to_end[at.col]); });
}

// Starts to take a tile of the state, or of its gradient, across a chunk.
inline void start_advance(Tile& state, const Left& added, Shared& keys, const Decays& decays) {
    each([&](Place at) { state[at] *= decays.across(); });
    start_ab(state, added, keys);
}

// Where one chunk's data lie. `index` counts the chunks of the whole batch.
struct Chunk {
    i64 index, first_token;
    int tokens;

    Chunk(i64 sequence, int i, int length)
        : index(sequence * ceil_div(length, CHUNK) + i), first_token(sequence * length + i * CHUNK), tokens(length - i * CHUNK) {}
    Chunk(int index, int length) : Chunk(index / ceil_div(length, CHUNK), index % ceil_div(length, CHUNK), length) {}

    Window<T> channels(Matrix<T> x, int strip) const {
        return window(x, first_token, first_channel(strip), tokens, strip_width(strip));
    }

    Window<T> keys(Matrix<T> b, int group, int tile) const {
        return window(b, first_token, group * STATE + tile * TILE, tokens, tile_width(tile));
    }

    Window<T> state(Vector<T> states, int strip, int tile) const {
        return {states + ((index * STRIPS + strip) * STATE_TILES + tile) * TILE * TILE, TILE, TILE, TILE};
    }

    const Decays* decays(Vector<Decays> all, int strip) const { return all + (index * HEADS + strip / HEAD_STRIPS); }
};
