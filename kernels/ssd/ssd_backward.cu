// A chunk's gradients, from the state S at its start and the state's gradient dS at its end.
// With M = (c b^T) * between * weight and G = the sum over heads of (dy x^T) * between * weight:
//
//     dc = sum over heads of from_start * (dy S)           + G b
//     db = sum over heads of (weight * to_end * x) dS      + G^T c
//     dx = weight * to_end * (b dS^T) + M^T dy + skip dy
//
// A block walks all the strips of a group, so the sums over heads stay in registers. Its first
// warpgroup takes the tokens as readers of the state (dc), and its second as writers (db, dx).
#include "ssd/ssd.cuh"

constexpr int THREADS = 2 * WARPGROUP, SLICES = STATE_TILES / SLICE;

struct Stage {
    Shared x, dy, state[SLICE], d_state[SLICE];
};

constexpr int ROOM = (SHARED_LIMIT - 2 * SLICE * sizeof(Shared) - 1024) / (sizeof(Stage) + sizeof(Decays));
constexpr int STAGES = smaller(smaller(3, GROUP_STRIPS), ROOM);

struct SharedStorage {
    Shared b[SLICE], c[SLICE];
    Stage stages[STAGES];
    Decays decays[STAGES];
};

inline void as_readers(Tile (&dc)[SLICE], Tile& d_scores, DecayGradients& d_decays, const Tile& scores, Shared* c, Stage& stage,
                       const Decays& decays) {
    RowSums arriving;
    UNROLL for (int n = 0; n < SLICE; n++) {
        Tile part = {};
        add_ab(part, stage.dy, stage.state[n]);
        Left queries = load_left(c[n]);
        each([&](Place at) {
            float value = part[at] * decays.from_start[at.row];
            dc[n][at] += value;
            arriving.add(at, value, queries[at]);
        });
    }

    float across = 0.f;
    UNROLL for (int n = 0; n < SLICE; n++) {
        Left state = load_left(stage.state[n]), d_state = load_left(stage.d_state[n]);
        each([&](Place at) { across = fmaf(state[at], d_state[at], across); });
    }
    across = warp_sum(across) * decays.across();
    if (lane_id() == 0) d_decays.across[warp_id() % 4] = across;

    Tile pairs = {};
    add_abt(pairs, &stage.dy, &stage.x);
    ColumnSums leaving;
    each([&](Place at) {
        float value = pairs[at] * decays.between(at.row, at.col) * decays.weight[at.col];
        d_scores[at] += value;
        float flow = at.row == at.col ? 0.f : value * scores[at];
        arriving.add(at, flow);
        leaving.add(at, flow);
    });
    arriving.store(d_decays.arriving);
    leaving.store(d_decays.leaving[warp_id()]);
}

// `scores` is transposed here: a row is a writer.
inline void as_writers(Tile (&db)[SLICE], Tile& dx, DecayGradients& d_decays, const Tile& scores, Shared* b, Stage& stage,
                       const Decays& decays, float skip, bool first_slice) {
    Left x = load_left(stage.x);
    Left scaled = make_left([&](Place at) { return x[at] * (decays.weight[at.row] * decays.to_end[at.row]); });
    UNROLL for (int n = 0; n < SLICE; n++) start_ab(db[n], scaled, stage.d_state[n]);

    dx = {};
    start_abt<SLICE>(dx, b, stage.d_state);
    Left mix = make_left([&](Place at) { return scores[at] * decays.between(at.col, at.row); });
    finish(db, dx);
    RowSums to_end;
    each([&](Place at) {
        dx[at] *= decays.to_end[at.row];
        to_end.add(at, dx[at], x[at]);
    });
    to_end.store(d_decays.to_end);
    add_ab(dx, mix, stage.dy);

    Left dy = load_left(stage.dy);
    x = load_left(stage.x);  // again: cheaper than holding it
    RowSums d_weight;
    float d_skip = 0.f;
    each([&](Place at) {
        d_weight.add(at, dx[at], x[at]);
        d_skip = fmaf(dy[at], x[at], d_skip);
        dx[at] = fmaf(skip, dy[at], dx[at] * decays.weight[at.row]);
    });
    d_weight.store(d_decays.weight);
    d_skip = warp_sum(d_skip);
    if (lane_id() == 0) d_decays.skip[warp_id() % 4] = first_slice ? d_skip : 0.f;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
ssd_backward(Matrix<T> dx, Matrix<T> db, Matrix<T> dc, Vector<DecayGradients> all_d_decays, Matrix<T> dy, Matrix<T> x,
             Matrix<T> b, Matrix<T> c, Vector<T> states, Vector<T> d_states, Vector<Decays> all_decays, Vector<float> skip,
             int length, int first_tile) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    if (SLICES == 1) first_tile = 0;  // so that the compiler knows it
    Chunk chunk(blockIdx.x / GROUPS, length);
    int group = blockIdx.x % GROUPS, first = group * GROUP_STRIPS;
    bool readers = warpgroup_id() == 0, first_slice = first_tile == 0;
    Shared *own = readers ? memory.c : memory.b, *other = readers ? memory.b : memory.c;
    wait_for_inputs();

    Tile scores = {}, d_own[SLICE] = {};
    Tile d_rest = {};  // G for the readers, and a strip's dx for the writers
    UNROLL for (int n = 0; n < SLICE; n++) {
        load_async<THREADS>(memory.b[n], chunk.keys(b, group, first_tile + n));
        load_async<THREADS>(memory.c[n], chunk.keys(c, group, first_tile + n));
    }
    pipeline<STAGES>(
        GROUP_STRIPS,
        [&](int i, int s) {
            Stage& stage = memory.stages[s];
            load_async<THREADS>(stage.x, chunk.channels(x, first + i));
            load_async<THREADS>(stage.dy, chunk.channels(dy, first + i));
            UNROLL for (int n = 0; n < SLICE; n++) {
                load_async<THREADS>(stage.state[n], chunk.state(states, first + i, first_tile + n));
                load_async<THREADS>(stage.d_state[n], chunk.state(d_states, first + i, first_tile + n));
            }
            load_async<THREADS>(memory.decays[s], chunk.decays(all_decays, first + i));
        },
        [&](int i, int s) {
            if (i == 0) add_abt<SLICE>(scores, own, other);
            int strip = first + i;
            DecayGradients& d_decays = all_d_decays[(i64(blockIdx.x) * GROUP_STRIPS + i) * SLICES + first_tile / SLICE];
            if (readers) return as_readers(d_own, d_rest, d_decays, scores, memory.c, memory.stages[s], memory.decays[s]);
            float through = first_slice ? skip[strip / HEAD_STRIPS] : 0.f;
            as_writers(d_own, d_rest, d_decays, scores, memory.b, memory.stages[s], memory.decays[s], through, first_slice);
            if (!first_slice) add(d_rest, chunk.channels(dx, strip));
            store(chunk.channels(dx, strip), d_rest);
        });

    // The readers hand G to the writers through a stage that is now free.
    Shared& handed = memory.stages[0].x;
    __syncthreads();
    if (readers) store(handed, d_rest);
    __syncthreads();
    Left g = readers ? load_left(handed) : load_left<true>(handed);
    UNROLL for (int n = 0; n < SLICE; n++) {
        add_ab(d_own[n], g, other[n]);
        store(chunk.keys(readers ? dc : db, group, first_tile + n), d_own[n]);
    }
}

LAUNCH(THREADS, sizeof(SharedStorage))
