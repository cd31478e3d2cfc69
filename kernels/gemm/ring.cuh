// The frame of a persistent product on Hopper. Needs T, Out, A_K_IN_ROW, B_K_IN_ROW, ROW_TILES, COL_TILES, CLUSTER and BOXES.
//
// A block stays on its SM and works through its share of the output. One thread keeps a ring of
// stages full through TMA; each of ROW_TILES warpgroups multiplies 64 rows. The
// CLUSTER blocks of a cluster sit above one another and load each tile of b once between them.
#pragma once
#include "lib/common.cuh"
#include "lib/hopper.cuh"

constexpr int TILE = 64, WARPS = 4 * ROW_TILES, THREADS = 32 * WARPS + 128;
constexpr int DEPTH = 128 / sizeof(T);       // of a stage, along K
constexpr int BOX_COLS = 128 / sizeof(Out);  // a warp stores 16 rows of 128 bytes at a time
constexpr int BAND = 16 / CLUSTER;           // clusters that run down a column before moving right, for L2

struct alignas(1024) Tiles {
    T a[ROW_TILES][TILE * DEPTH], b[COL_TILES][TILE * DEPTH];
};

struct alignas(1024) Box {
    u8 bytes[16 * 128];

    u8* at(int row, int byte) { return bytes + row * 128 + (byte ^ row % 8 * 16); }
};

template <class Stage> struct SharedStorage {
    static constexpr int STAGES = smaller(8, (SHARED_LIMIT - BOXES * WARPS * sizeof(Box) - 1024) / sizeof(Stage));

    Stage stages[STAGES];
    Box boxes[WARPS][BOXES];
    Barrier full[STAGES], empty[STAGES];
};

// A thread's place in the ring.
template <class Stage> struct Ring {
    SharedStorage<Stage>& memory;
    int index = 0, parity = 0;

    void advance() {
        if (++index == SharedStorage<Stage>::STAGES) index = 0, parity ^= 1;
    }

    Stage& filled() {
        memory.full[index].wait(parity);
        return memory.stages[index];
    }

    // Tells every block of the cluster that this warpgroup is done with a stage.
    void release(int stage) {
        if (threadIdx.x % 128 >= CLUSTER) return;
        if constexpr (CLUSTER == 1) memory.empty[stage].arrive();
        else memory.empty[stage].arrive_at(threadIdx.x % 128);
    }
};

// A block's work on one share. The slice is of K, or of a batch.
struct Job {
    int top, left, slice, first_k, steps;
};

// The shares of an output that go to one cluster each.
struct Shares {
    int down, across;

    Shares(int m, int n) : down(ceil_div(m, CLUSTER * ROW_TILES * TILE)), across(ceil_div(n, COL_TILES * TILE)) {}

    int count() const { return down * across; }

    // Jobs are numbered slice after slice. Slices cut K into pieces of slice_k if SPLIT, and else each takes all of it.
    template <bool SPLIT> Job job(int number, int k, int slice_k = 0) const {
        int slice = number / count(), share = number % count();
        int band_top = share / (BAND * across) * BAND, in_band = share % (BAND * across);
        int height = smaller(BAND, down - band_top);
        int row = (band_top + in_band % height) * CLUSTER + blockIdx.x % CLUSTER;
        return {row * ROW_TILES * TILE, in_band / height * COL_TILES * TILE, slice, slice * slice_k,
                ceil_div(SPLIT ? smaller(slice_k, k - slice * slice_k) : k, DEPTH)};
    }
};

// Calls work(job) for this block's jobs of one product.
template <class Work> inline void for_each_job(int m, int n, int k, int slice_k, Work work) {
    Shares shares(m, n);
    int jobs = shares.count() * ceil_div(k, slice_k);
    for (int job = blockIdx.x / CLUSTER; job < jobs; job += gridDim.x / CLUSTER) work(shares.job<true>(job, k, slice_k));
}

template <bool K_IN_ROW, int BLOCKS, class Map> inline void fetch(T* tile, const Map& map, int outer, int inner, Barrier& full) {
    map.template load<BLOCKS>(tile, K_IN_ROW ? outer : inner, K_IN_ROW ? inner : outer, full);
}

// meanwhile(steps) follows each step's loads, with the number of steps still to come.
template <class Map, class Meanwhile>
inline void produce(Ring<Tiles>& ring, Job job, const Map& a, const Map& b, Meanwhile meanwhile) {
    for (int step = 0; step < job.steps; step++, ring.advance()) {
        Tiles& stage = ring.memory.stages[ring.index];
        Barrier& full = ring.memory.full[ring.index];
        int inner = job.first_k + step * DEPTH;
        ring.memory.empty[ring.index].wait(ring.parity ^ 1);
        full.arrive_expecting(sizeof(Tiles));
        UNROLL for (int i = 0; i < ROW_TILES; i++) fetch<A_K_IN_ROW, 1>(stage.a[i], a, job.top + i * TILE, inner, full);
        UNROLL for (int j = 0; j < COL_TILES; j++)
            if (j % CLUSTER == blockIdx.x % CLUSTER) fetch<B_K_IN_ROW, CLUSTER>(stage.b[j], b, job.left + j * TILE, inner, full);
        meanwhile(job.steps - 1 - step);
    }
}

template <class Map> inline void produce(Ring<Tiles>& ring, Job job, const Map& a, const Map& b) {
    produce(ring, job, a, b, [](int) {});
}

// The same for a product that is added to `out`. The last steps each bring a little of that into L2, since
// otherwise all blocks would wait for memory at once.
template <bool ADDED>
inline void produce_for(const TensorMap& out, Ring<Tiles>& ring, Job job, const TensorMap& a, const TensorMap& b) {
    constexpr int ACROSS = COL_TILES * TILE / BOX_COLS;
    produce(ring, job, a, b, [&](int steps) {
        if (!ADDED || steps >= WARPS * ACROSS / 2) return;
        UNROLL for (int box = 2 * steps; box < 2 * steps + 2; box++)
            out.prefetch_box(job.top + box / ACROSS * 16, job.left + box % ACROSS * BOX_COLS);
    });
}

// Has issue(stage) start the wgmmas of each of the next stages. Pin their sums before and after.
template <class Stage, class Issue> inline void consume(Ring<Stage>& ring, int steps, Issue issue) {
    int previous = 0;
    for (int step = 0; step < steps; step++, ring.advance()) {
        Stage& stage = ring.filled();
        wgmma_begin();
        issue(stage);
        wgmma_commit();
        wgmma_wait<1>();  // this step runs on while the one before gives its stage back
        if (step > 0) ring.release(previous);
        previous = ring.index;
    }
    wgmma_wait<0>();
    ring.release(previous);
}

using Sums = float[32 * COL_TILES];

// For 16-bit floats.
template <class Half> inline void multiply_halves(Sums& sums, Ring<Tiles>& ring, int steps, int warpgroup) {
    pin(sums);
    consume(ring, steps, [&](Tiles& stage) {
        UNROLL for (int k = 0; k < 4; k++)
            wgmma<Half, A_K_IN_ROW, B_K_IN_ROW>(sums, describe<A_K_IN_ROW>(stage.a[warpgroup], k), describe<B_K_IN_ROW>(stage.b, k));
    });
    pin(sums);
}

// Adds `rows` x `cols` values from `from` to a warp's 16 rows. PAIRED promises that its rows start on 8 bytes.
template <bool PAIRED = false> inline void add(Sums& sums, const float* from, i64 stride, int rows, int cols) {
    if (PAIRED && rows >= 16 && cols >= COL_TILES * TILE) {
        from += lane_id() / 4 * stride + lane_id() % 4 * 2;
        UNROLL for (int i = 0; i < 32 * COL_TILES; i += 2) {
            auto pair = load<2>(from + i / 2 % 2 * 8 * stride + i / 4 * 8);
            sums[i] += pair[0], sums[i + 1] += pair[1];
        }
        return;
    }
    UNROLL for (int i = 0; i < 32 * COL_TILES; i++) {
        int row = lane_id() / 4 + i / 2 % 2 * 8, col = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        if (row < rows && col < cols) sums[i] += from[row * stride + col];
    }
}

// Puts 32 bytes of each of a warp's rows into a box, from `byte` on.
inline void put(Box& box, int lane, int byte, const float* values) {
    if constexpr (sizeof(Out) == 2) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; i++) words[i] = pack<Out>(values[2 * i], values[2 * i + 1]);
        store_matrices(box.at(lane % 16, byte + lane / 16 * 16), words);
    } else {
        store<2>((float*)box.at(lane / 4, byte + lane % 4 * 8), {values[0], values[1]});
        store<2>((float*)box.at(lane / 4 + 8, byte + lane % 4 * 8), {values[2], values[3]});
    }
}

// Sends a warp's 16 rows out through its boxes in turn.
template <auto PUT = put, class Map> inline void send(const Sums& sums, Box* boxes, int& turn, const Map& out, int top, int left) {
    int lane = lane_id();
    UNROLL for (int col = 0; col < COL_TILES * TILE; col += BOX_COLS) {
        Box& box = boxes[turn = (turn + 1) % BOXES];
        if (lane == 0) wait_stores<BOXES - 1>();
        __syncwarp();
        UNROLL for (int part = 0; part < 4; part++) PUT(box, lane, 32 * part, sums + col / 2 + part * BOX_COLS / 8);
        fence_shared();
        __syncwarp();
        if (lane == 0) out.store(&box, top, left + col);
    }
}

// A whole kernel. One thread runs prepare(), which may not touch the inputs; then one runs producer(ring),
// and every other warp that multiplies runs consumer(ring, warp).
template <class Stage, class Prepare, class Producer, class Consumer>
inline void take_roles(Prepare prepare, Producer producer, Consumer consumer) {
    auto& memory = shared_memory<SharedStorage<Stage>>();
    if (threadIdx.x == 0) {
        prepare();
        for (int s = 0; s < memory.STAGES; s++) memory.full[s].init(1), memory.empty[s].init(CLUSTER * ROW_TILES);
    }
    if constexpr (CLUSTER > 1) cluster_sync();
    else __syncthreads();
    wait_for_inputs();

    Ring<Stage> ring{memory};
    int warp = shuffle(warp_id(), 0);  // through a shuffle, so that the compiler knows it is uniform
    if (warp >= WARPS) {
        if constexpr (ROW_TILES > 1) shrink_registers<40>();
        if (threadIdx.x == 32 * WARPS) producer(ring);
    } else {
        if constexpr (ROW_TILES > 1) grow_registers<232>();
        consumer(ring, warp);
        if (lane_id() == 0) wait_stores<0>();
    }
    if constexpr (CLUSTER > 1) cluster_sync();  // no block leaves while another may still signal it
}
