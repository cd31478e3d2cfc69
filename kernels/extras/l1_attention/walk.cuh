// What the kernels of the row-normalised scores share; mamba_rt/backends/interface/extras/scores.py has the maths.
//
// A block is one warpgroup. It owns a tile of tokens, which are the rows of its Tiles, and walks all the others, which
// are the columns. Every operand streams through shared memory, 64 features at a time, so heads may have any width.
#pragma once
#define KEEP_ADDRESSES
#include "lib/tile.cuh"

constexpr float EPSILON = 1e-6f;
constexpr int Q_DEPTH = ceil_div(LATENT, TILE), V_DEPTH = ceil_div(WIDTH, TILE);
constexpr bool HAS_VALUES = WIDTH > 0;

// What the backward pass needs to know of a row of P.
struct alignas(8) Note {
    float inverse;  // of the denominator
    float mean;     // dP . P
};

inline float sign(float x) { return float(x > 0.f) - float(x < 0.f); }

inline void add(Tile& c, const Left& a) {
    each([&](Place at) { c[at] += a[at]; });
}

// One sequence of a matrix with COUNT heads, each SIZE wide. If there is one, all heads share it.
template <int COUNT, int SIZE> struct Heads {
    Matrix<T> tokens;
    int length;

    Window<T> operator()(int head, int tile, int n) const {
        return window(tokens, tile * TILE, head % COUNT * SIZE + n * TILE, length - tile * TILE, SIZE - n * TILE);
    }
};

// The block's place, when each of COUNT heads of its result is split among PARTS blocks.
template <int COUNT = HEADS, int PARTS = 1> struct Block {
    int length, tiles, part, tile, head;
    i64 sequence;

    Block(int length) : length(length), tiles(ceil_div(length, TILE)) {
        int index = blockIdx.x / PARTS;
        part = blockIdx.x % PARTS, tile = index % tiles, head = index / tiles % COUNT, sequence = index / tiles / COUNT;
    }

    template <int N, int SIZE> Heads<N, SIZE> of(Matrix<T> x) const { return {{x[sequence * length], x.stride}, length}; }

    // A tile of P or of its gradient.
    Window<T> square(Matrix<T> p, int rows, int cols) const {
        return window(p, (sequence * HEADS + head) * length + rows * TILE, cols * TILE, length - rows * TILE, length - cols * TILE);
    }

    Note* notes(Vector<Note> all, int head, int tile) const { return all + ((sequence * HEADS + head) * tiles + tile) * TILE; }

    // s - t, where t is the row and s the column, in the tile `other`. The second term is a constant.
    float offset(Place at, int other) const {
        int corner = place(0).col - place(0).row;
        return float((other - tile) * TILE + corner) + float(at.col - at.row - corner);
    }

    // R[t, s] from q[t] . q[s], or 0 beyond the sequence. With the slope negated it is R[s, t].
    float raw(float dot, Place at, int other, float scale, float slope) const {
        bool inside = at.col - place(0).col < length - other * TILE - place(0).col;
        return inside ? fmaf(dot, scale, slope * offset(at, other)) : 0.f;
    }
};

// One without columns is not loaded.
struct Windows {
    Window<T> first, second;
};

struct Stage {
    Shared first, second;
};

constexpr int STAGES = 3;

// Hands out pairs of tiles in order, and loads ahead. source(turn, step) says where each of a turn's STEPS pairs lies.
template <int STEPS, class Source> struct Feed {
    Source source;
    int count, taken = 0;

    Feed(Source source, int turns) : source(source), count(turns * STEPS) {
        NO_UNROLL for (int i = 0; i < STAGES - 1; i++) start(i);
    }

    static Stage& stage(int i) { return shared_memory<Stage[STAGES]>()[i % STAGES]; }

    void start(int i) {
        if (i < count) {
            Windows from = source(i / STEPS, i % STEPS);
            if (from.first.cols > 0) load_async<WARPGROUP>(stage(i).first, from.first);
            if (from.second.cols > 0) load_async<WARPGROUP>(stage(i).second, from.second);
        }
        commit_copies();
    }

    Stage& next() {
        tiles_ready<STAGES - 2>();  // also: everyone has left the stage that is refilled next
        start(taken + STAGES - 1);
        return stage(taken++);
    }

    // c += first second^T, over the next `depth` pairs.
    void add_dots(Tile& c, int depth) {
        NO_UNROLL for (int n = 0; n < depth; n++) {
            Stage& pair = next();
            add_abt(c, &pair.first, &pair.second);
        }
    }
};

template <int STEPS, class Source> inline Feed<STEPS, Source> make_feed(int turns, Source source) { return {source, turns}; }

// SHARE tiles of W x, summed over a walk. Each row of W is divided by its L1 norm so far, which is what the forward
// pass wants, and which keeps the backward pass's weights within the range of f16.
struct Blend {
    static constexpr int STEPS = ceil_div(SHARE, 2);
    static constexpr float LIFT = 16384.f;  // away from f16's subnormal numbers

    Tile sums[SHARE] = {};
    float norms[2] = {EPSILON, EPSILON};

    // Where the tiles of x lie that a block takes at this step.
    template <class X> static Windows windows(X x, int head, int tile, int part, int step) {
        return {x(head, tile, part * SHARE + 2 * step), x(head, tile, part * SHARE + 2 * step + 1)};
    }

    template <class Tiles> void add(const Tile& weights, Tiles& feed) {
        RowSums sizes;
        each([&](Place at) { sizes.add(at, fabsf(weights[at])); });
        float shrink[2], factor[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float norm = norms[r] + warp_sum<4>(sizes.values[r]);
            shrink[r] = norms[r] / norm, factor[r] = LIFT / norm, norms[r] = norm;
        }
        Left left = make_left([&](Place at) { return weights[at] * factor[at.which_row()]; });
        Stage* pair;
        UNROLL for (int n = 0; n < SHARE; n++) {
            if (n % 2 == 0) pair = &feed.next();
            each([&](Place at) { sums[n][at] *= shrink[at.which_row()]; });
            add_ab(sums[n], left, n % 2 ? pair->second : pair->first);
        }
    }

    // Stores scale W x, and with NORMALIZE leaves the rows divided. Tiles beyond the head hold anything, and go nowhere.
    template <bool NORMALIZE, class Out> void finish(Out out, int head, int tile, int part, float scale = 1.f) {
        UNROLL for (int n = 0; n < SHARE; n++) {
            each([&](Place at) { sums[n][at] *= scale / LIFT * (NORMALIZE ? 1.f : norms[at.which_row()]); });
            store(out(head, tile, part * SHARE + n), sums[n]);
        }
    }
};

constexpr int parts_of(int width) { return ceil_div(width, SHARE * TILE); }
