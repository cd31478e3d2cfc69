// The instructions that only sm_90a has: wgmma, TMA, mbarriers and clusters.
// Shared tiles are 64 x 64 16-bit values with the 128-byte swizzle, aligned to 1,024 bytes.
#pragma once
#include "lib/ptx.cuh"

// Makes this thread's writes to shared memory visible to wgmma and TMA.
inline void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- wgmma ----

// Describes step `k`, of 4 to a tile, through consecutive tiles whose rows, or else columns, run along K.
template <bool K_IN_ROW> inline u64 describe(const void* tile, int k) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = (1024ull / 16) << 32;
    constexpr u32 TILE_STEP = 8192 / 16, NEXT_TILE = TILE_STEP << 16;
    u32 start = (shared_address(tile) & 0x3ffff) / 16;
    asm volatile("" : "+r"(start));  // or it would be kept from one product to the next, and spill
    return SWIZZLE_128 | EIGHT_ROWS | start + (NEXT_TILE + k / 4 * TILE_STEP + k % 4 * (K_IN_ROW ? 2 : 128));
}

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> inline void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the asynchronous instructions.
template <int N> inline void pin(float (&c)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(c[i])::"memory");
}

#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define REGISTERS_0 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define THIRD_16 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_1 THIRD_16 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_2 \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_3 \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OUT_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define OUT_16(i) OUT_4(i), OUT_4(i + 4), OUT_4(i + 8), OUT_4(i + 12)
#define OUT_32(i) OUT_16(i), OUT_16(i + 16)
#define WGMMA(shape, operands, ...)                                                                       \
    if constexpr (is_same<Half, bf16>)                                                                    \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__);     \
    else                                                                                                  \
        asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__)

// c (64 x 2 REGISTERS) += a (64 x 16) b, both described in shared memory.
template <class Half, bool A_K_IN_ROW, bool B_K_IN_ROW, int REGISTERS>
inline void wgmma(float (&c)[REGISTERS], u64 a, u64 b) {
#define INPUTS "l"(a), "l"(b), "n"(int(!A_K_IN_ROW)), "n"(int(!B_K_IN_ROW))
    if constexpr (REGISTERS == 8) {
        WGMMA("m64n16k16", "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, %10, %11;", OUT_4(0), OUT_4(4) : INPUTS);
    } else if constexpr (REGISTERS == 16) {
        WGMMA("m64n32k16", "{" FIRST_16 "}, %16, %17, 1, 1, 1, %18, %19;", OUT_16(0) : INPUTS);
    } else if constexpr (REGISTERS == 48) {
        WGMMA("m64n96k16", "{" REGISTERS_0 ", " THIRD_16 "}, %48, %49, 1, 1, 1, %50, %51;", OUT_32(0), OUT_16(32) : INPUTS);
    } else if constexpr (REGISTERS == 32) {
        WGMMA("m64n64k16", "{" REGISTERS_0 "}, %32, %33, 1, 1, 1, %34, %35;", OUT_32(0) : INPUTS);
    } else if constexpr (REGISTERS == 64) {
        WGMMA("m64n128k16", "{" REGISTERS_0 ", " REGISTERS_1 "}, %64, %65, 1, 1, 1, %66, %67;",
              OUT_32(0), OUT_32(32) : INPUTS);
    } else if constexpr (REGISTERS == 96) {
        WGMMA("m64n192k16", "{" REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2 "}, %96, %97, 1, 1, 1, %98, %99;",
              OUT_32(0), OUT_32(32), OUT_32(64) : INPUTS);
    } else {
        WGMMA("m64n256k16",
              "{" REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2 ", " REGISTERS_3 "}, %128, %129, 1, 1, 1, %130, %131;",
              OUT_32(0), OUT_32(32), OUT_32(64), OUT_32(96) : INPUTS);
    }
#undef INPUTS
}

// The same for 64 columns, with a in registers.
template <class Half, bool B_K_IN_ROW> inline void wgmma(float (&c)[32], const u32* a, u64 b) {
    WGMMA("m64n64k16", "{" REGISTERS_0 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;",
          OUT_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(!B_K_IN_ROW)));
}

template <int COUNT> inline void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> inline void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// The reverse of load_matrices.
inline void store_matrices(void* row, const u32* words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// ---- barriers and clusters ----

inline void cluster_sync() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }

// Completes a phase once `count` threads have arrived and the expected bytes have landed.
struct Barrier {
    u64 word;

    void init(int count) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n fence.mbarrier_init.release.cluster;"
                     ::"r"(shared_address(this)), "r"(count) : "memory");
    }
    void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    // Arrives at this barrier's counterpart in block `rank` of the cluster.
    void arrive_at(int rank) {
        asm volatile("{ .reg .b32 remote;\n mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)), "r"(rank)
                     : "memory");
    }
    void wait(int parity) {
        asm volatile("{ .reg .pred done;\n again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// ---- TMA ----

// A matrix and the box to move at a time, encoded by the driver. Reads beyond the matrix give
// zeros, and writes beyond it are dropped.
struct alignas(64) TensorMap {
    u64 words[16];

    void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    // Loads a box into the same place in each of the cluster's first BLOCKS blocks, or into this one.
    template <int BLOCKS = 1> void load(void* shared, int row, int col, Barrier& landed) const {
        if constexpr (BLOCKS == 1)
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)), "l"(this), "r"(col), "r"(row),
                         "r"(shared_address(&landed)) : "memory");
        else
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)), "l"(this),
                         "r"(col), "r"(row), "r"(shared_address(&landed)), "h"(u16((1 << BLOCKS) - 1)) : "memory");
    }

    // For a map whose box is several tiles along the rows. What is read ONCE is the first to leave L2.
    template <bool ONCE, int BLOCKS = 1> void load_tiles(void* shared, int row, int first_tile, Barrier& landed) const {
        u64 policy;
        if constexpr (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
        if constexpr (BLOCKS == 1)
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                         " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)), "l"(this), "r"(0), "r"(row),
                         "r"(first_tile), "r"(shared_address(&landed)), "l"(policy) : "memory");
        else
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                         ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared_address(shared)), "l"(this),
                         "r"(0), "r"(row), "r"(first_tile), "r"(shared_address(&landed)), "h"(u16((1 << BLOCKS) - 1)),
                         "l"(policy) : "memory");
    }

    // The same box, only as far as L2.
    void prefetch_tiles(int row, int first_tile) const {
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];" ::"l"(this), "r"(0), "r"(row),
                     "r"(first_tile) : "memory");
    }

    void prefetch_box(int row, int col) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.tile [%0, {%1, %2}];" ::"l"(this), "r"(col), "r"(row)
                     : "memory");
    }

    void store(const void* shared, int row, int col) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                     "cp.async.bulk.commit_group;" ::"l"(this), "r"(col), "r"(row), "r"(shared_address(shared))
                     : "memory");
    }
};

// Waits until at most PENDING of this thread's stores still read shared memory.
template <int PENDING> inline void wait_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
