// One pass of a stable radix sort of entries, by the digit of their row that starts at bit `shift`.
//
// Warp after warp takes `share` neighbouring entries, 32 at a time, and has a counter of its own for each digit.
// Ballots show a lane the others with its digit, and one of them counts for all, so no two threads meet at a counter.
#pragma once
#include "extras/embedding_bag/bags.cuh"

constexpr int BITS = 9, DIGITS = 1 << BITS, THREADS = DIGITS, WARPS = THREADS / 32;

struct Tally {
    int counters[WARPS][DIGITS];

    // Counts the warp's entries in order, and calls visit(entry, its digit's counter before it).
    template <class Visit> void count_on(Vector<Entry> entries, int count, int share, int shift, Visit visit) {
        constexpr int AHEAD = 4;
        int first = (blockIdx.x * WARPS + warp_id()) * share, end = smaller(first + share, count);
        NO_UNROLL for (; first < end; first += 32 * AHEAD) {
            Entry own[AHEAD];
            UNROLL for (int j = 0; j < AHEAD; j++) own[j] = entries[smaller(first + 32 * j + lane_id(), end - 1)];
            UNROLL for (int j = 0; j < AHEAD; j++) {
                bool real = first + 32 * j + lane_id() < end;
                int digit = own[j].row >> shift & DIGITS - 1;
                u32 peers = __ballot_sync(~0u, real);
                UNROLL for (int bit = 0; bit < BITS; bit++) {
                    u32 ones = __ballot_sync(~0u, digit >> bit & 1);
                    peers &= digit >> bit & 1 ? ones : ~ones;
                }
                int &counter = counters[warp_id()][digit], before = counter, rank = __popc(peers & (1u << lane_id()) - 1);
                __syncwarp();  // all have read their counters
                if (real && rank == 0) counter = before + __popc(peers);
                __syncwarp();
                if (real) visit(own[j], before + rank);
            }
        }
    }

    // Counts the block's entries from zero.
    void count_all(Vector<Entry> entries, int count, int share, int shift) {
        UNROLL for (int warp = 0; warp < WARPS; warp++) counters[warp][threadIdx.x] = 0;
        __syncthreads();
        count_on(entries, count, share, shift, [](Entry, int) {});
        __syncthreads();
    }
};
