// A warpgroup that walks the chunks of one sequence for one strip, with SLICE tiles of the state in registers.
// It makes each chunk's queries, keys and values in shared memory, so that they never exist anywhere else.
// Needs ALIGNED, SLICE and INPUT_STRIDE.
#pragma once
#include "lib/rows.cuh"
#include "lib/tile.cuh"
#include "mamba3/mamba3.cuh"

constexpr int STATE_TILES = ceil_div(STATE, TILE), SLICES = STATE_TILES / SLICE;

// Blocks to an SM. At the published sizes the registers just allow three.
constexpr int RESIDENT = sizeof(T) == 2 && ALIGNED && STATE == SLICE * TILE && HEAD_DIM % TILE == 0 ? 3 : 1;

// In making a tile, a thread takes 16 bytes of every DOWN-th row. All of those rows have one rank.
constexpr int DOWN = WARPGROUP * PER_COPY / TILE, OWN_ROWS = TILE / DOWN;
static_assert(CHUNK == TILE && DOWN % ROWS == 0);

// How the two rows of the scan that meet at a place of a tile are related. If READERS, a tile's row reads what its
// column wrote; otherwise it is the other way round.
template <bool READERS> struct Meeting {
    bool same_token;
    float between;  // the decay; zero unless the reader is a later token of the same document

    Meeting(const Steps& steps, Place at) {
        Reach reach = steps.reach[at.row];
        int gap = reach.token - place(0).col / ROWS - (at.index / 4 * 8 + at.index % 2) / ROWS;
        float by_row = steps.decays.log2_sum[at.row], by_column = steps.decays.log2_sum[at.col];
        float decay = fast_exp2(READERS ? by_row - by_column : by_column - by_row);
        same_token = gap == 0;
        between = u32((READERS ? gap : -gap) - 1) < (READERS ? reach.before : reach.after) ? decay : 0.f;
    }
};

// COUNT neighbours, of which only the first `valid` are read. The others are zero.
template <int COUNT, class E> inline Packed<E, COUNT> load_some(const E* from, int valid) {
    if constexpr (ALIGNED) return load<COUNT>(from, valid > 0);
    float values[COUNT];
    repeat<COUNT>([&](int i) { values[i] = i < valid ? widen(from[i]) : 0.f; });
    Packed<E, COUNT> packed;
    packed.set(values);
    return packed;
}

struct Operands {
    Shared q[SLICE], k[SLICE], v;
    Shared state[SLICE];
};

using Inputs = Rows<T, INPUT_STRIDE>;
using Normed = Rows<T, 2 * GROUPS * STATE>;
using Turns = Rows<Turn, HEADS * TURN_WIDTH>;
using Outputs = Rows<T, CHANNELS>;

struct Sources {
    Inputs inputs;
    Normed normed;
    Turns turns;
    Vector<Steps> steps;
    Vector<float> b_bias, c_bias, mimo_x;
};

struct Walk {
    int sequence = blockIdx.x / STRIPS, strip = blockIdx.x % STRIPS, head = strip / HEAD_STRIPS;
    int offset = strip % HEAD_STRIPS * TILE, width = HEAD_DIM % TILE ? HEAD_DIM - offset : TILE;  // within the head
    int length, chunks, first_tile;
    u32 thread = threadIdx.x;  // read anew for each chunk

    Walk(int length, int first_tile) : length(length), chunks(ceil_div(length, SPAN)), first_tile(SLICES > 1 ? first_tile : 0) {}

    int own_row(int i) const { return thread / (TILE / PER_COPY) + i * DOWN; }
    int own_column() const { return thread % (TILE / PER_COPY) * PER_COPY; }
    int own_rank() const { return own_row(0) % ROWS; }

    int first_key(int n) const { return (first_tile + n) * TILE; }
    int key_width(int n) const { return STATE % TILE ? STATE - first_key(n) : TILE; }
    int tokens(int chunk) const { return length - chunk * SPAN; }
    i64 first_token(int chunk) const { return i64(sequence) * length + chunk * SPAN; }
    i64 number(int chunk) const { return i64(sequence) * chunks + chunk; }

    template <int STRIDE> Window<T> channels(Rows<T, STRIDE> y, int chunk) const {
        return window<T>(y, first_token(chunk) * ROWS, head * HEAD_DIM + offset, tokens(chunk) * ROWS, width);
    }

    // Of a matrix with several keys side by side.
    template <int STRIDE> Window<T> keys(Rows<T, STRIDE> k, int which, int chunk, int n) const {
        return window<T>(k, first_token(chunk) * ROWS, which * STATE + first_key(n), tokens(chunk) * ROWS, key_width(n));
    }

    Window<float> carried(float* state, int n) const {
        return {state + i64(head * HEAD_DIM + offset) * STATE + first_key(n), STATE, width, key_width(n)};
    }

    Window<T> saved(Vector<T> states, int chunk, int n) const {
        return {states + ((number(chunk) * STRIPS + strip) * STATE_TILES + first_tile + n) * TILE * TILE, TILE, TILE, TILE};
    }

    // Where a column of one rank lies in weights of that width. Without the shuffle, the compiler would keep each
    // such address from chunk to chunk, and it has no registers for them.
    int of_rank(int rank, int width, int column) const { return (shuffle(head, 0) * RANK + rank) * width + column; }

    // Brings what `prepare` reads, and no other head shares, closer.
    void foresee(const Sources& from, int chunk) const {
        int i = thread / 2;
        if (chunk < 0 || i >= smaller(SPAN, tokens(chunk))) return;
        if (thread % 2) prefetch(from.inputs[first_token(chunk) + i] + X_AT + head * HEAD_DIM + offset);
        else prefetch(from.turns[first_token(chunk) + i] + head * TURN_WIDTH);
        if (thread * 128 < sizeof(Steps)) prefetch((const char*)steps_of(from, chunk) + thread * 128);
    }

    // Fills q, k, v and `steps`, and waits for them and for any loads that the caller has started.
    // It stores `state` while they are on their way.
    template <bool QUERIES = true>
    void prepare(Operands& to, Steps& steps, const Sources& from, int chunk, const Tile (&state)[SLICE]) {
        thread = thread_anew();
        int group = head / (HEADS / GROUPS);
        repeat<SLICE>([&](int n) {
            load_async<WARPGROUP>(to.k[n], keys(from.normed, group, chunk, n));
            if (QUERIES) load_async<WARPGROUP>(to.q[n], keys(from.normed, GROUPS + group, chunk, n));
        });
        load_async<WARPGROUP>(steps, steps_of(from, chunk));
        commit_copies();

        Packed<Turn, PER_COPY> turns[SLICE][OWN_ROWS];
        Packed<T, PER_COPY> x[OWN_ROWS];
        repeat<OWN_ROWS>([&](int i) {
            int token = own_row(i) / ROWS, channels = token < tokens(chunk) ? width - own_column() : 0;
            const T* row = from.inputs[first_token(chunk) + token] + X_AT + head * HEAD_DIM + offset;
            const Turn* table = from.turns[first_token(chunk) + token] + head * TURN_WIDTH + own_column();
            x[i] = load_some<PER_COPY>(row + own_column(), channels);
            repeat<SLICE>([&](int n) {
                turns[n][i] = load<PER_COPY>(table + first_key(n), turning(n) && token < tokens(chunk));
            });
        });
        Bias biases[2][SLICE];
        repeat<SLICE>([&](int n) { biases[0][n] = bias(from.b_bias, n), biases[1][n] = bias(from.c_bias, n); });
        repeat<SLICE>([&](int n) { store(to.state[n], state[n]); });
        make_values(to.v, from.mimo_x, [&](int i, int j) { return x[i][j]; });
        wait_copies<0>();  // a thread goes on with the very bytes that it has loaded
        repeat<SLICE * OWN_ROWS>([&](int both) {
            int n = both / OWN_ROWS, i = both % OWN_ROWS;
            make_key(to.k[n].at(own_row(i), own_column()), biases[0][n], turns[n][i], n);
            if (QUERIES) make_key(to.q[n].at(own_row(i), own_column()), biases[1][n], turns[n][i], n);
        });
        tiles_ready();
    }

    // x(i, j) is column j of this thread's part of its row i.
    template <class Input> void make_values(Shared& v, Vector<float> mimo_x, Input x) const {
        const float* weights = mimo_x + of_rank(own_rank(), HEAD_DIM, offset + own_column());
        auto scales = load_some<PER_COPY>(weights, MIMO && own_rank() < RANK ? width - own_column() : 0);
        repeat<OWN_ROWS>([&](int i) {
            float values[PER_COPY];
            repeat<PER_COPY>([&](int j) { values[j] = MIMO ? x(i, j) * scales[j] : x(i, j); });
            store(v.at(own_row(i), own_column()), values);
        });
    }

private:
    static constexpr int HALF = PER_COPY / 2;

    const Steps* steps_of(const Sources& from, int chunk) const { return from.steps + (number(chunk) * HEADS + head); }
    bool turning(int n) const { return first_key(n) + TILE <= TURN_WIDTH || first_key(n) + own_column() < TURN_WIDTH; }

    // For a thread's columns of one tile. With MIMO, checkpoints store a pair's two columns apart.
    struct Bias {
        Packed<float, HALF> halves[2];

        float operator[](int j) const { return MIMO ? halves[j % 2][j / 2] : halves[j / HALF][j % HALF]; }
    };

    Bias bias(Vector<float> biases, int n) const {
        int valid = own_rank() < RANK ? key_width(n) - own_column() : 0;
        const float* stored = biases + of_rank(own_rank(), STATE, own_column() / (1 + MIMO)) + first_key(n) / (1 + MIMO);
        return {load_some<HALF>(stored, MIMO ? valid / 2 : valid),
                load_some<HALF>(stored + (MIMO ? STATE / 2 : HALF), MIMO ? valid / 2 : valid - HALF)};
    }

    // Adds the head's bias to 16 bytes of normed b or c, and rotates them.
    void make_key(T* at, const Bias& bias, Packed<Turn, PER_COPY> turns, int n) const {
        auto normed = load<PER_COPY>(at, own_rank() < RANK);
        float values[PER_COPY];
        repeat<HALF>([&](int j) {
            Pair pair = {normed[2 * j] + bias[2 * j], normed[2 * j + 1] + bias[2 * j + 1]};
            if (turning(n)) pair = pair * Pair{turns[2 * j], turns[2 * j + 1]};
            values[2 * j] = pair.re, values[2 * j + 1] = pair.im;
        });
        store(at, values);
    }
};
