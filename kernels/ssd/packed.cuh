// Tiles in global memory, in the order in which a warp holds them in registers. A band is one warp's 16 rows of a tile.
#pragma once
#include "lib/tile.cuh"

constexpr int BAND = 16, TILE_BANDS = TILE / BAND;

inline int own_band() { return first_row() / BAND; }

// A band of a Left. Reads bypass L1, so they may come before wait_for_inputs.
struct PackedLeft {
    static constexpr int QUADS = sizeof(Left) / sizeof(uint4);
    uint4 quads[QUADS][32];

    // Only the quads that have some of the first `cols` columns are read. The rest are zeros.
    Left read(int cols = TILE) const {
        Left left;
        UNROLL for (int i = 0; i < QUADS; i++) {
            uint4 quad = i * (TILE / QUADS) < cols ? __ldcg(&quads[i][lane_id()]) : uint4{};
            left.words[4 * i] = quad.x, left.words[4 * i + 1] = quad.y, left.words[4 * i + 2] = quad.z, left.words[4 * i + 3] = quad.w;
        }
        return left;
    }

    void prefetch_columns(int cols) const { prefetch_all(this, ceil_div(cols, TILE / QUADS) * sizeof quads[0]); }

    // The tile's first `count` columns, or rows, and then zeros.
    Left first_columns(int count) const {
        Left left = read(count);
        UNROLL for (int i = 0; i < 32; i += PER_WORD) {
            int kept = count - place(i).col;
            left.words[i / PER_WORD] &= kept >= PER_WORD ? ~0u : kept > 0 ? 0xffff : 0;
        }
        return left;
    }

    Left first_rows(int count) const {
        Left left = read(first_row() < count ? TILE : 0);
        UNROLL for (int i = 0; i < 32; i += PER_WORD)
            if (place(i).row >= count) left.words[i / PER_WORD] = 0;
        return left;
    }

    void write(const Left& left) {
        UNROLL for (int i = 0; i < QUADS; i++)
            quads[i][lane_id()] = {left.words[4 * i], left.words[4 * i + 1], left.words[4 * i + 2], left.words[4 * i + 3]};
    }

    // Any one element, for any thread.
    T& at(int row, int col) {
        int index = col / 8 * 4 + row / 8 * 2 + col % 2, lane = row % 8 * 4 + col % 8 / 2;
        return reinterpret_cast<T*>(&quads[index / PER_COPY][lane])[index % PER_COPY];
    }
};

// A band of a state in f32, as two planes: the values rounded to T, which is all that a decode step reads, and the rest.
// In bf16 the rest is each value's low 16 bits, and one more that says whether it was rounded up. In f16, whose range
// is narrower, it is the whole value.
struct PackedState {
    static constexpr int REST_WORDS = is_same<T, bf16> ? 17 : sizeof(T) == 2 ? 32 : 0;  // for each lane
    static constexpr int FLOATS = sizeof(PackedLeft) / 4 + 32 * REST_WORDS;
    float* data;

    PackedLeft& rounded() const { return *reinterpret_cast<PackedLeft*>(data); }
    u32& rest(int word) const { return reinterpret_cast<u32*>(&rounded() + 1)[32 * word + lane_id()]; }

    Tile read() const {
        Tile tile;
        Left high = rounded().read(is_same<T, f16> ? 0 : TILE);
        each([&](Place at) {
            if constexpr (is_same<T, bf16>) {
                u32 low = rest(at.index / 2) >> at.index % 2 * 16 & 0xffff, went_up = rest(16) >> at.index & 1;
                tile[at] = __uint_as_float((__float_as_uint(high[at]) - (went_up << 16)) | low);
            } else {
                tile[at] = REST_WORDS ? __uint_as_float(rest(at.index)) : high[at];
            }
        });
        return tile;
    }

    void write(const Tile& tile) const {
        Left high = to_left(tile);
        rounded().write(high);
        u32 went_up = 0;
        each([&](Place at) {
            u32 bits = __float_as_uint(tile[at]);
            if constexpr (is_same<T, bf16>) {
                if (at.index % 2) rest(at.index / 2) = bits << 16 | __float_as_uint(tile.values[at.index - 1]) & 0xffff;
                if ((bits ^ __float_as_uint(high[at])) >> 16) went_up |= 1u << at.index;
            } else if constexpr (REST_WORDS > 0) {
                rest(at.index) = bits;
            }
        });
        if constexpr (is_same<T, bf16>) rest(16) = went_up;
    }
};
