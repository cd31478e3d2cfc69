// The gradients of r, k and w for one chunk, head and tile of rho's rows, by a warpgroup. It first sums over the strips
//
//     d_reads = dy rho^T       d_writes = v d_rho^T       d_scores = dy v^T       d_across = the rows of rho * d_rho
//
// and then goes back through rho_scores. Without BY_ROW, r is k, and dk gets the gradient of both.
// If LEARNED, `d_decay` gets partial sums: a row for each chunk, or without BY_ROW for each chunk and tile.
// Further constants: LEARNED, and Out, the type of dr and dk.
#include "extras/rho/shares.cuh"

constexpr int STAGES = sizeof(T) == 2 ? 2 : 1;

struct Stage {
    Shared dy, v, state, d_state;
};

struct Afterwards {
    Shared d_pairs, operands;
    float d_w[4][TILE], d_across[TILE];  // the first by warp
};

struct SharedStorage {
    union {
        Stage stages[STAGES];
        Afterwards afterwards;
    };
    Shared inputs[1 + BY_ROW];  // k, r
    Decays decays;
};

// x + x^T, where x is value(place).
template <class Value> inline Left symmetric(Shared& room, Value value) {
    Left x = make_left(value);
    store(room, x);
    __syncthreads();
    Left transposed = load_left<true>(room);
    return make_left([&](Place at) { return x[at] + transposed[at]; });
}

// Makes the gradient of x w^exponent(place) that of x. One decay needs only one of the sums.
template <class X, class Exponent>
inline void unscale(Tile& d, ColumnSums& d_w, const X& x, const Decays& decays, Exponent exponent) {
    each([&](Place at) {
        if (LEARNED) d_w.add(BY_ROW ? at : place(0), d[at] * x[at] * decays.slope(exponent(at), at.col));
        d[at] *= decays.power(exponent(at), at.col);
    });
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && !BY_ROW && !LEARNED ? 3 : 1)
rho_scores_backward(Matrix<Out> dr, Matrix<Out> dk, Matrix<float> d_decay, Matrix<T> dy, Matrix<T> r, Matrix<T> k, Matrix<T> v,
                    Vector<T> states, Vector<T> d_states, Vector<float> decay, Vector<int> positions, int length, int value_step) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    Afterwards& room = memory.afterwards;
    Shared &keys = memory.inputs[0], &readers = memory.inputs[BY_ROW];
    const Decays& decays = memory.decays;
    int tile = blockIdx.x % ROW_TILES, number = blockIdx.x / ROW_TILES / HEADS;
    wait_for_inputs();
    Chunk chunk = Chunk::numbered(number, blockIdx.x / ROW_TILES % HEADS, positions, length);
    load_async<WARPGROUP>(keys, chunk.keys(k, tile));
    if (BY_ROW) load_async<WARPGROUP>(readers, chunk.keys(r, tile));
    memory.decays.fill(decay, chunk.head, tile);

    Tile d_reads = {}, d_writes = {}, d_scores = {};
    RowSums d_across;
    pipeline<STAGES>(
        STRIPS,
        [&](int strip, int s) {
            Stage& stage = memory.stages[s];
            load_async<WARPGROUP>(stage.dy, chunk.values(dy, WIDTH, strip));
            load_async<WARPGROUP>(stage.v, chunk.values(v, value_step, strip));
            load_async<WARPGROUP>(stage.state, chunk.state(states, tile, strip));
            load_async<WARPGROUP>(stage.d_state, chunk.state(d_states, tile, strip));
        },
        [&](int, int s) {
            Stage& stage = memory.stages[s];
            add_abt(d_reads, &stage.dy, &stage.state);
            add_abt(d_writes, &stage.v, &stage.d_state);
            add_abt(d_scores, &stage.dy, &stage.v);
            if constexpr (LEARNED) {
                Left state = load_left(stage.state), d_state = load_left(stage.d_state);
                each([&](Place at) { d_across.add(at, state[at], d_state[at]); });
            }
        });
    Exponents exponents(chunk, positions);
    __syncthreads();  // the stages become `room`

    // From here on, d_reads and d_writes are dr and dk.
    ColumnSums d_w;
    unscale(d_reads, d_w, load_left(readers), decays, [&](Place at) { return exponents.from_start(at.row); });
    unscale(d_writes, d_w, load_left(keys), decays, [&](Place at) { return exponents.to_end(at.row); });

    if constexpr (BY_ROW) {
        Left d_pairs = symmetric(room.d_pairs, [&](Place at) { return exponents.sees(at.row, at.col) ? d_scores[at] : 0.f; });
        NO_UNROLL for (Level level = {1}; level.half < TILE; level.half *= 2) {
            level.fill(room.operands, readers, keys, decays);
            Tile d_operands = {};
            add_ab(d_operands, make_left([&](Place at) { return level.parts(at.row, at.col) ? d_pairs[at] : 0.f; }), room.operands);
            unscale(d_operands, d_w, level.inputs(readers, keys), decays, [&](Place at) { return level.exponent(at.row); });
            each([&](Place at) {
                d_reads[at] += level.later(at.row) ? d_operands[at] : 0.f;
                d_writes[at] += level.later(at.row) ? 0.f : d_operands[at];
            });
        }
    } else {
        each([&](Place at) { d_writes[at] += d_reads[at]; });
        Tile dots = {};
        if (LEARNED) add_abt(dots, &keys, &keys);
        unscale(d_scores, d_w, dots, decays, [&](Place at) { return exponents.between(at.row, at.col); });
        add_ab(d_writes, symmetric(room.d_pairs, [&](Place at) { return d_scores[at]; }), keys);
    }

    if constexpr (LEARNED) {
        d_w.store(room.d_w[warp_id()]);
        d_across.store(room.d_across);
        __syncthreads();
        int row = threadIdx.x % TILE, column = chunk.head * ROWS + tile * TILE + row;
        float total = room.d_across[row] * decays.slope(exponents.across(), row);
        UNROLL for (int warp = 0; warp < 4; warp++) total += room.d_w[warp][row];
        if constexpr (BY_ROW) {
            if (threadIdx.x < smaller(TILE, extent<ROWS>(tile))) d_decay[number][column] = total * row_decay_slope(decay[column]);
        } else {
            total = block_sum<WARPGROUP>(threadIdx.x < TILE ? total : 0.f);
            if (threadIdx.x == 0) d_decay[i64(number) * ROW_TILES + tile][chunk.head] = total;
        }
    }
    if (BY_ROW) store(chunk.keys(dr, tile, true), d_reads);
    store(chunk.keys(dk, tile, true), d_writes);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
