// A slot's pending tokens, as the tiles that mamba2_step multiplies. Channels and columns beyond the sizes hold zeros.
#pragma once
#include "mamba2/pending.cuh"
#include "ssd/ssd.cuh"

constexpr int KEY_TILES = GROUPS * STATE_TILES;

struct PendingTokens {
    float* data;

    float* dt(int head) const { return pending_dt(data, head); }

    // A band of a strip's x, with a column for each token.
    PackedLeft& inputs(int strip, int band) const { return bands()[first_band(strip) + band]; }

    // A band of a tile of b, with a row for each token.
    PackedLeft& keys(int group, int tile, int band) const {
        return bands()[HEADS * HEAD_BANDS + (group * STATE_TILES + tile) * TILE_BANDS + band];
    }

    T& input(int token, int strip, int channel) const { return inputs(strip, channel / BAND).at(channel % BAND, token); }
    T& key(int token, int group, int n) const { return keys(group, n / TILE, token / BAND).at(token % BAND, n % TILE); }

    // The first `count` tokens, and then zeros. These may come before wait_for_inputs.
    Left read_inputs(int strip, int count) const { return inputs(strip, own_band()).first_columns(has_band(strip) ? count : 0); }
    Left read_keys(int group, int tile, int count) const { return keys(group, tile, own_band()).first_rows(count); }

    // Each of these fills one tile from `count` tokens, which are the rows of a matrix of any type.
    template <class E> void write_inputs(int strip, Matrix<E> x, int count) const {
        Window<E> from = window(x, 0, first_channel(strip), count, strip_width(strip));
        Left left = make_left([&](Place at) { return from.holds(at.col, at.row) ? widen(*from.at(at.col, at.row)) : 0.f; });
        if (has_band(strip)) inputs(strip, own_band()).write(left);
    }

    template <class E> void write_keys(int group, int tile, Matrix<E> b, int count) const {
        Window<E> from = window(b, 0, group * STATE + tile * TILE, count, tile_width(tile));
        Left left = make_left([&](Place at) { return from.holds(at.row, at.col) ? widen(*from.at(at.row, at.col)) : 0.f; });
        keys(group, tile, own_band()).write(left);
    }

  private:
    PackedLeft* bands() const { return reinterpret_cast<PackedLeft*>(dt(HEADS)); }
};
