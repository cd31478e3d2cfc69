// 64 x 64 tiles, worked on by a warpgroup (four warps of 16 rows each). Needs T and ALIGNED.
//
//   Window   part of a matrix in global memory, at most 64 x 64
//   Shared   values of type T in shared memory; the right-hand side of a product
//   Left     values of type T in registers; the left-hand side
//   Tile     f32 accumulators in registers
//
// A product absorbs K in ascending order: with wgmma on sm_90a, mma.sync elsewhere, and one
// fused multiply-add at a time when T is f32.
#pragma once
#include "lib/common.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "lib/hopper.cuh"
#endif

constexpr int TILE = 64;
constexpr int WARPGROUP = 128;
constexpr int PER_COPY = 16 / sizeof(T);  // elements in one 16-byte copy

// ALIGNED promises that every row of every window starts on 16 bytes.
template <class E> struct Window {
    E* data;
    i64 stride;
    int rows, cols;  // either may exceed the tile

    E* at(int row, int col) const { return data + row * stride + col; }
    bool holds(int row, int col) const { return row < rows && col < cols; }
};

template <class E> inline Window<E> window(Matrix<E> matrix, i64 row, i64 col, int rows, int cols) {
    return {matrix[row] + col, matrix.stride, rows, cols};
}

struct alignas(1024) Shared {
    T items[TILE * TILE];

    // Swizzled, so that the same 16 bytes of eight rows fall in different banks.
    T* at(int row, int col) { return items + row * TILE + (col ^ row % 8 * PER_COPY); }
};

// One of the 32 places that a thread holds in a Tile or a Left: two rows by 16 columns.
struct Place {
    int index, row, col;

    int which_row() const { return index / 2 % 2; }
    int which_col() const { return index / 4 * 2 + index % 2; }
};

// Through a shuffle, so that the compiler knows it is the same in every lane.
inline int warpgroup_id() { return shuffle(warp_id(), 0) / 4; }
inline int first_row() { return warp_id() % 4 * 16; }
inline int first_row(u32 thread) { return thread % WARPGROUP / 32 * 16; }

// Loads and stores work out their addresses anew each time, since most scans have no registers to keep them in.
// A kernel that has them may be faster if it defines KEEP_ADDRESSES before it includes this file.
#ifdef KEEP_ADDRESSES
inline u32 thread_for_address() { return threadIdx.x; }
#else
inline u32 thread_for_address() { return thread_anew(); }
#endif

inline Place place(int index) {
    return {index, first_row() + lane_id() / 4 + index / 2 % 2 * 8, index / 4 * 8 + lane_id() % 4 * 2 + index % 2};
}

template <class Visit> inline void each(Visit visit) {
    UNROLL for (int index = 0; index < 32; index++) visit(place(index));
}

struct Tile {
    float values[32];

    float& operator[](Place at) { return values[at.index]; }
    float operator[](Place at) const { return values[at.index]; }
};

struct Left {
    u32 words[8 * sizeof(T)];

    float operator[](Place at) const {
        if constexpr (sizeof(T) == 4) return __uint_as_float(words[at.index]);
        else return unpack<T>(words[at.index / 2], at.index % 2);
    }
};

// Rounds value(place) to T at every place.
template <class Value> inline Left make_left(Value value) {
    Left left;
    UNROLL for (int i = 0; i < 8 * sizeof(T); i++) {
        if constexpr (sizeof(T) == 4) left.words[i] = __float_as_uint(value(place(i)));
        else left.words[i] = pack<T>(value(place(2 * i)), value(place(2 * i + 1)));
    }
    return left;
}

inline Left to_left(const Tile& tile) {
    return make_left([&](Place at) { return tile[at]; });
}

// ---- global memory to shared ----

// Starts loading a window, with zeros beyond its edges. THREADS neighbouring threads take part.
template <int THREADS> inline void load_async(Shared& to, Window<T> from) {
    constexpr int ACROSS = TILE / PER_COPY, DOWN = THREADS / ACROSS;
    u32 thread = thread_for_address();
    int top = thread % THREADS / ACROSS, col = thread % ACROSS * PER_COPY;
    if (ALIGNED && from.rows >= TILE && from.cols >= TILE) {
        const T* source = from.at(top, col);
        UNROLL for (int step = 0; step < TILE; step += DOWN, source += DOWN * from.stride)
            copy_async(to.at(top, col) + step * TILE, source);
        return;
    }
    int count = larger(0, smaller(from.cols - col, PER_COPY));
    NO_UNROLL for (int step = 0; step < TILE; step += DOWN) {
        int row = top + step;
        T* target = to.at(top, col) + step * TILE;
        if constexpr (ALIGNED) {
            bool inside = from.holds(row, col);
            copy_async(target, inside ? from.at(row, col) : from.data, inside ? count * sizeof(T) : 0);
        } else {
            NO_UNROLL for (int i = 0; i < PER_COPY; i++) target[i] = from.holds(row, col + i) ? *from.at(row, col + i) : T{};
        }
    }
}

// The same for a whole structure.
template <int THREADS, class Record> inline void load_async(Record& to, const Record* from) {
    static_assert(sizeof(Record) % 16 == 0 && sizeof(Record) <= 16 * THREADS);
    int offset = thread_for_address() % THREADS * 16;
    if (offset < sizeof(Record)) copy_async((char*)&to + offset, (const char*)from + offset);
}

// Waits for all but the last PENDING committed loads, and for the whole block.
template <int PENDING = 0> inline void tiles_ready() {
    wait_copies<PENDING>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_shared();
#endif
    __syncthreads();
}

// The same for tiles that a warpgroup has stored for its own use.
inline void warpgroup_tiles_ready() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    fence_shared();
#endif
    sync_warpgroup();
}

// Calls use(i, stage) for each i < count, while fetch(i, stage) loads up to STAGES - 1 items ahead.
template <int STAGES, class Fetch, class Use> inline void pipeline(int count, Fetch fetch, Use use) {
    auto start = [&](int i) {
        if (i < count) fetch(i, i % STAGES);
        commit_copies();
    };
    NO_UNROLL for (int i = 0; i < STAGES - 1; i++) start(i);
    NO_UNROLL for (int i = 0; i < count; i++) {
        if constexpr (STAGES == 1) {
            __syncthreads();
            start(i);
            tiles_ready();
        } else {
            tiles_ready<STAGES - 2>();  // also: everyone has left the stage that is refilled next
            start(i + STAGES - 1);
        }
        use(i, i % STAGES);
    }
}

// ---- shared memory and registers ----

template <bool TRANSPOSE = false> inline Left load_left(Shared& from) {
    if constexpr (sizeof(T) == 4) {
        return make_left([&](Place at) { return widen(TRANSPOSE ? *from.at(at.col, at.row) : *from.at(at.row, at.col)); });
    } else {
        Left left;
        u32 thread = thread_for_address();
        int line = thread % 8, row = first_row(thread) + thread / 8 % 2 * 8;
        UNROLL for (int k = 0; k < 4; k++) {
            int col = 16 * k + thread % 32 / 16 * 8;
            load_matrices<TRANSPOSE>(left.words + 4 * k, TRANSPOSE ? from.at(col + line, row) : from.at(row + line, col));
        }
        return left;
    }
}

constexpr int PER_WORD = 4 / sizeof(T);

inline void store(Shared& to, const Left& left) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (sizeof(T) == 2) {
        u32 thread = thread_for_address();
        int row = first_row(thread) + thread % 16;
        UNROLL for (int k = 0; k < 4; k++) store_matrices(to.at(row, 16 * k + thread % 32 / 16 * 8), left.words + 4 * k);
        return;
    }
#endif
    UNROLL for (int i = 0; i < 32; i += PER_WORD) *(u32*)to.at(place(i).row, place(i).col) = left.words[i / PER_WORD];
}

inline void store(Shared& to, const Tile& tile) { store(to, to_left(tile)); }

// Fills a row, or a column, that holds zeros with the 64 values at `from`, in shared memory.
inline void set_row(Left& left, int row, const T* from) {
    UNROLL for (int i = 0; i < 32; i += PER_WORD)
        if (place(i).row == row) left.words[i / PER_WORD] = *(const u32*)(from + place(i).col);
}

inline void set_column(Left& left, int col, const T* from) {
    u32 bits[2];
    UNROLL for (int i = 0; i < 2; i++) {
        if constexpr (sizeof(T) == 4) bits[i] = __float_as_uint(widen(from[place(2 * i).row]));
        else bits[i] = u32(*(const u16*)(from + place(2 * i).row)) << col % 2 * 16;
    }
    UNROLL for (int i = 0; i < 32; i += PER_WORD)
        if (place(i).col == col - col % PER_WORD) left.words[i / PER_WORD] |= bits[place(i).which_row()];
}

// ---- products ----

// Starts c += a b, or c += a b^T if TRANSPOSE. Until `finish`, only further products may touch c.
// ROUND_TO_TF32 lets f32 use the tensor cores. The first ZEROS columns of a are promised to be zero.
template <bool TRANSPOSE = false, bool ROUND_TO_TF32 = false, int ZEROS = 0>
inline void start_product(Tile& c, const Left& a, Shared& b) {
    if constexpr (ROUND_TO_TF32) {
        // The instruction's places k and k + 4 take our columns 2k and 2k + 1, on both sides.
        UNROLL for (int k = 0; k < 8; k++) {
            u32 left[4], right[2];
            UNROLL for (int i = 0; i < 4; i++) left[i] = to_tf32(a[place(4 * k + i % 2 * 2 + i / 2)]);
            UNROLL for (int n = 0; n < 8; n++) {
                int inner = 8 * k + lane_id() % 4 * 2, col = 8 * n + lane_id() / 4;
                UNROLL for (int i = 0; i < 2; i++)
                    right[i] = to_tf32(widen(TRANSPOSE ? *b.at(col, inner + i) : *b.at(inner + i, col)));
                mma_tf32_16x8x8(c.values + 4 * n, left, right);
            }
        }
    } else if constexpr (sizeof(T) == 4) {
        // The four lanes that share a pair of rows take turns to hand out their columns of a.
        // Each eighth moves to the front in turn, so that the loop need not be unrolled.
        Left rest = a;
        NO_UNROLL for (int first = 0; first < TILE; first += 8) {
            NO_UNROLL for (int owner = 0; owner < 4; owner++) {
                UNROLL for (int odd = 0; odd < 2; odd++) {
                    int k = first + 2 * owner + odd, lane = lane_id() / 4 * 4 + owner;
                    float column[2] = {shuffle(rest[place(odd)], lane), shuffle(rest[place(2 + odd)], lane)};
                    each([&](Place at) {
                        c[at] = fmaf(column[at.which_row()], widen(TRANSPOSE ? *b.at(at.col, k) : *b.at(k, at.col)), c[at]);
                    });
                }
            }
            UNROLL for (int i = 4; i < 8 * sizeof(T); i++) rest.words[i - 4] = rest.words[i];
        }
    } else {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        pin(c.values);
        wgmma_begin();
        UNROLL for (int k = ZEROS / 16; k < 4; k++) wgmma<T, TRANSPOSE>(c.values, a.words + 4 * k, describe<TRANSPOSE>(&b, k));
        wgmma_commit();
#else
        int line = lane_id() % 8;
        UNROLL for (int k = ZEROS / 16; k < 4; k++) {
            UNROLL for (int n = 0; n < 4; n++) {
                int inner = 16 * k + lane_id() / 8 % 2 * 8, col = 16 * n + lane_id() / 16 * 8;
                u32 right[4];
                load_matrices<!TRANSPOSE>(right, TRANSPOSE ? b.at(col + line, inner) : b.at(inner + line, col));
                mma_16x8x16<T>(c.values + 8 * n, a.words + 4 * k, right);
                mma_16x8x16<T>(c.values + 8 * n + 4, a.words + 4 * k, right + 2);
            }
        }
#endif
    }
}

// The same for the sum over COUNT pairs of tiles that both lie in shared memory.
template <bool TRANSPOSE, int COUNT> inline void start_product(Tile& c, Shared* a, Shared* b) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (sizeof(T) == 2) {
        pin(c.values);
        wgmma_begin();
        UNROLL for (int k = 0; k < 4 * COUNT; k++)
            wgmma<T, true, TRANSPOSE>(c.values, describe<true>(a, k), describe<TRANSPOSE>(b, k));
        wgmma_commit();
        return;
    }
#endif
    UNROLL for (int n = 0; n < COUNT; n++) start_product<TRANSPOSE>(c, load_left(a[n]), b[n]);
}

// Waits for every product that has been started. They all add to these tiles.
template <class... Sums> inline void finish(Sums&... sums) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (sizeof(T) == 2) {
        wgmma_wait<0>();
        (pin(reinterpret_cast<float(&)[sizeof sums / sizeof(float)]>(sums)), ...);
    }
#endif
}

inline void start_ab(Tile& c, Shared& a, Shared& b) { start_product<false, 1>(c, &a, &b); }
inline void start_ab(Tile& c, const Left& a, Shared& b) { start_product<false>(c, a, b); }
template <int COUNT = 1> inline void start_abt(Tile& c, Shared* a, Shared* b) { start_product<true, COUNT>(c, a, b); }
inline void start_abt(Tile& c, const Left& a, Shared& b) { start_product<true>(c, a, b); }

// The same, and the wait.
template <bool TRANSPOSE, bool ROUND_TO_TF32> inline void multiply(Tile& c, const Left& a, Shared& b) {
    start_product<TRANSPOSE, ROUND_TO_TF32>(c, a, b), finish(c);
}

inline void add_ab(Tile& c, Shared& a, Shared& b) { start_ab(c, a, b), finish(c); }
inline void add_ab(Tile& c, const Left& a, Shared& b) { start_ab(c, a, b), finish(c); }
template <int COUNT = 1> inline void add_abt(Tile& c, Shared* a, Shared* b) { start_abt<COUNT>(c, a, b), finish(c); }
inline void add_abt(Tile& c, const Left& a, Shared& b) { start_abt(c, a, b), finish(c); }

// One column of a Tile. The four lanes that share two rows all hold both values.
struct Column {
    float values[4] = {};

    static int row(int i) { return place(2 * i).row; }
    float& operator[](int i) { return values[2 * i]; }
};

// c += a v, with the bits of a whole product. The 64 values of v lie in shared memory, from a multiple of 16 bytes.
inline void add_av(Column& c, const Left& a, const T* v) {
    if constexpr (sizeof(T) == 4) {
        UNROLL for (int k = 0; k < TILE; k++) {
            UNROLL for (int i = 0; i < 2; i++)
                c[i] = fmaf(shuffle(a[place(k / 8 * 4 + 2 * i + k % 2)], lane_id() / 4 * 4 + k % 8 / 2), widen(v[k]), c[i]);
        }
    } else {
        u32 right[8];
        UNROLL for (int half = 0; half < 2; half++) load_matrices<false>(right + 4 * half, v + 32 * half + lane_id() / 8 * 8);
        UNROLL for (int k = 0; k < 4; k++) mma_16x8x16<T>(c.values, a.words + 4 * k, right + 2 * k);
    }
}

// ---- sums ----

// A thread's running sums for its two rows.
struct RowSums {
    float values[2] = {};

    void add(Place at, float a, float b = 1.f) { values[at.which_row()] = fmaf(a, b, values[at.which_row()]); }

    // Writes each row's total to to[row].
    void store(float* to) const {
        UNROLL for (int i = 0; i < 2; i++) {
            float total = warp_sum<4>(values[i]);
            if (lane_id() % 4 == 0) to[place(2 * i).row] = total;
        }
    }
};

// A thread's running sums for its 16 columns.
struct ColumnSums {
    float values[16] = {};

    void add(Place at, float a) { values[at.which_col()] += a; }

    // Writes each column's total over this warp's rows to to[col]. In every round a lane hands
    // half of its columns to a partner, so that it ends with two whole sums.
    void store(float* to) {
        UNROLL for (int kept = 8; kept >= 2; kept /= 2) {
            bool upper = lane_id() & 2 * kept;
            UNROLL for (int i = 0; i < 8; i++) {
                if (i >= kept) continue;
                float given = shuffle_xor(upper ? values[i] : values[i + kept], 2 * kept);
                values[i] = (upper ? values[i + kept] : values[i]) + given;
            }
        }
        ::store<2>(to + 2 * lane_id(), {values[0], values[1]});
    }
};

// ---- registers and global memory ----

// Rounds a window of f32, or its transpose, to T. It bypasses L1, so it may come before wait_for_inputs.
template <bool TRANSPOSE = false> inline Left read_left(Window<float> from) {
    Tile tile = {};
    each([&](Place at) {
        if constexpr (TRANSPOSE || !ALIGNED) {
            int row = TRANSPOSE ? at.col : at.row, col = TRANSPOSE ? at.row : at.col;
            if (from.holds(row, col)) tile[at] = __ldcg(from.at(row, col));
        } else if (at.index % 2 == 0 && from.holds(at.row, at.col)) {
            float2 pair = __ldcg((const float2*)from.at(at.row, at.col));
            tile[at] = pair.x, tile.values[at.index + 1] = pair.y;
        }
    });
    return to_left(tile);
}

// A whole tile, by a warpgroup, to a window that is whole and aligned.
inline void copy_out(Window<T> to, Shared& from) {
    constexpr int ACROSS = TILE / PER_COPY;
    u32 thread = thread_for_address();
    int top = thread % WARPGROUP / ACROSS, col = thread % ACROSS * PER_COPY;
    UNROLL for (int step = 0; step < TILE; step += WARPGROUP / ACROSS)
        *(Packed<T, PER_COPY>*)to.at(top + step, col) = load<PER_COPY>(from.at(top, col) + step * TILE);
}

template <class E> inline void add(Tile& tile, Window<E> from) {
    each([&](Place at) {
        if (from.holds(at.row, at.col)) tile[at] += widen(*from.at(at.row, at.col));
    });
}

// A STREAMED tile is the first to leave L2, and goes there in whole lines. That takes more shuffles, and pays where L2 is busy.
template <bool STREAMED = false, class E> inline void store(Window<E> to, const Tile& tile) {
    if constexpr (ALIGNED && sizeof(E) == 2) {
        if (to.cols >= TILE) {
            // The lanes of a row, or of two, trade pairs until each holds 16 contiguous bytes twice.
            constexpr int LANES = STREAMED ? 8 : 4;
            u32 thread = thread_for_address();
            int own = thread % LANES, top = first_row(thread) + thread % 32 / LANES * (LANES / 4);
            UNROLL for (int half = 0; half < 2; half++) {
                const float* values = tile.values + 2 * half;
                u32 words[8];
                UNROLL for (int i = 0; i < 8; i++) words[i] = pack<E>(values[4 * i], values[4 * i + 1]);
                UNROLL for (int bit = 1; bit < LANES; bit *= 2) {
                    UNROLL for (int i = 0; i < 8; i++) {
                        if (i & bit) continue;
                        u32 &low = words[i], &high = words[i + bit];
                        u32 given = shuffle_xor(own & bit ? low : high, bit);
                        low = own & bit ? given : low;
                        high = own & bit ? high : given;
                    }
                }
                UNROLL for (int i = 0; i < 2; i++) {
                    int row = top + 8 * half + (STREAMED ? i : 0);
                    const u32* part = words + 4 * i;
                    if (row >= to.rows) continue;
                    if constexpr (STREAMED) store_once(to.at(row, 8 * own), part);
                    else *(uint4*)to.at(row, 32 * i + 8 * own) = {part[0], part[1], part[2], part[3]};
                }
            }
            return;
        }
    }
    each([&](Place at) {
        if (to.holds(at.row, at.col)) *to.at(at.row, at.col) = narrow<E>(tile[at]);
    });
}
