// The CPU twin of kernels/lib/hopper.cuh. Twins of further instructions call machine.h as these do.
#pragma once
#include "lib/ptx.cuh"

template <bool K_IN_ROW> inline u64 describe(const void* tile, int k) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = (1024ull / 16) << 32;
    constexpr u32 TILE_STEP = 8192 / 16, NEXT_TILE = TILE_STEP << 16;
    u32 start = shared_address(tile) / 16;
    return SWIZZLE_128 | EIGHT_ROWS | start + (NEXT_TILE + k / 4 * TILE_STEP + k % 4 * (K_IN_ROW ? 2 : 128));
}

template <int PENDING> inline void wgmma_wait() { machine::finish_wgmma(PENDING); }
template <int N> inline void pin(float (&)[N]) {}

template <class Half> inline machine::Operand half_operand(u64 descriptor, bool k_in_row, const u32* registers = nullptr) {
    return {[](u32 bits) { return unpack<Half>(bits, 0); }, 2, descriptor, k_in_row, registers};
}

template <class Half, bool A_K_IN_ROW, bool B_K_IN_ROW, int REGISTERS>
inline void wgmma(float (&c)[REGISTERS], u64 a, u64 b) {
    machine::start_wgmma(c, 2 * REGISTERS, half_operand<Half>(a, A_K_IN_ROW), half_operand<Half>(b, B_K_IN_ROW));
}

template <class Half, bool B_K_IN_ROW> inline void wgmma(float (&c)[32], const u32* a, u64 b) {
    machine::start_wgmma(c, 64, half_operand<Half>(0, true, a), half_operand<Half>(b, B_K_IN_ROW));
}

template <int COUNT> inline void shrink_registers() {}
template <int COUNT> inline void grow_registers() {}

inline void store_matrices(void* row, const u32* words) {
    if (u64(row) % 16) machine::fail("misaligned stmatrix");
    const Parcel* rows = exchange(&row, sizeof row);
    for (int i = 0; i < 4; i++) (*(u32* const*)rows[8 * i + threadIdx.x % 32 / 4])[threadIdx.x % 4] = words[i];
    __syncwarp();
}

struct alignas(8) Barrier : machine::BarrierState {
    void init(int arrivals) { phase = blank = bytes = 0, count = pending = arrivals; }
    void arrive_expecting(int bytes) { machine::arrive_at_barrier(this, -1, bytes); }
    void arrive() { machine::arrive_at_barrier(this, -1, 0); }
    void arrive_at(int rank) { machine::arrive_at_barrier(this, rank, 0); }
    void wait(int parity) {
        if (blank || parity >> 1) machine::fail("a wait for an mbarrier that was never initialised, or for a parity above 1");
        machine::wait_until(parity ? is_in<0> : is_in<1>, this);
    }

    template <int PHASE> static bool is_in(const void* barrier) { return ((const Barrier*)barrier)->phase == PHASE; }
};

struct alignas(64) TensorMap : machine::Geometry {
    void prefetch() const {}
    void prefetch_box(int, int) const {}
    void prefetch_tiles(int, int) const {}

    template <int BLOCKS = 1> void load(void* shared, int row, int col, Barrier& landed) const {
        int at[] = {col, row};
        machine::start_load(*this, shared, at, 2, &landed, BLOCKS == 1 ? 0 : (1 << BLOCKS) - 1);
    }

    template <bool ONCE, int BLOCKS = 1> void load_tiles(void* shared, int row, int first_tile, Barrier& landed) const {
        int at[] = {0, row, first_tile};
        machine::start_load(*this, shared, at, 3, &landed, BLOCKS == 1 ? 0 : (1 << BLOCKS) - 1);
    }

    void store(const void* shared, int row, int col) const {
        int at[] = {col, row};
        machine::start_store(*this, shared, at, 2), machine::commit_stores();
    }
};

template <int PENDING> inline void wait_stores() { machine::finish_stores(PENDING); }
