// Runs a kernel's blocks one at a time, with a fibre for each thread. A warp runs until it meets a
// barrier, so a missing one gives a wrong result; launches and blocks alternate the order of warps.
// Shared memory starts as NaN, and an asynchronous copy leaves NaN until it is waited for.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) static unsigned char shared_bytes[256 << 10];
unsigned char* dynamic_shared = shared_bytes;
bool has_waited;

namespace {

enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Copy {
    void* to;
    const void* from;
    int bytes, group;
};

struct Thread {
    jmp_buf place;
    bool started;
    State state;
    int exchanges, groups;
    std::vector<Copy> copies;
};

constexpr int STACK = 256 << 10;
Thread threads[1024];
alignas(32) Parcel parcels[32][2][32];
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
unsigned launches;

[[noreturn]] void fail(const char* why) {
    fprintf(stderr, "emulator: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
    abort();
}

void pause(State state) {
    threads[threadIdx.x].state = state;
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void live() {
    for (;; pause(DONE)) kernel(arguments);
}

void resume(int index) {
    Thread& thread = threads[threadIdx.x = index];
    if (_setjmp(scheduler)) return;
    if (thread.started) _longjmp(thread.place, 1);
    thread.started = true;
    ucontext_t* context = new ucontext_t;
    getcontext(context);
    context->uc_stack.ss_sp = malloc(STACK), context->uc_stack.ss_size = STACK;
    makecontext(context, live, 0);
    setcontext(context);
}

// Runs a warp up to the block's next barrier, and says whether it has more to do.
bool run_warp(int first, bool backwards) {
    for (;;) {
        int counts[4] = {};
        for (int i = 0; i < 32; i++) {
            int index = first + (backwards ? 31 - i : i);
            if (threads[index].state != DONE) resume(index);
            counts[threads[index].state]++;
        }
        if (counts[AT_WARP] == 0) return counts[AT_BLOCK] > 0;
        if (counts[AT_WARP] < 32) fail("only part of a warp reached a collective instruction");
    }
}

float widen(unsigned word, int half, bool bfloat) {
    uint16_t bits = word >> 16 * half;
    return bfloat ? __builtin_bit_cast(float, uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

}  // namespace

void __syncthreads() { pause(AT_BLOCK); }

const Parcel* exchange(const void* value, int size) {
    Parcel* all = parcels[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2];
    if (size) memcpy(all[threadIdx.x % 32], value, size);
    pause(AT_WARP);
    return all;
}

void copy_async(void* shared, const void* global, int bytes) {
    if (uintptr_t(shared) % 16 || uintptr_t(global) % 16) fail("misaligned asynchronous copy");
    memset(shared, 0xff, 16);
    threads[threadIdx.x].copies.push_back({shared, global, bytes, threads[threadIdx.x].groups});
}

void commit_copies() { threads[threadIdx.x].groups++; }

void finish_copies(int pending) {
    Thread& thread = threads[threadIdx.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group < thread.groups - pending; ++copy) {
        memset(copy->to, 0, 16);
        memcpy(copy->to, copy->from, copy->bytes);
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

void emulate_ldmatrix(unsigned* out, const void* row, bool transpose) {
    if (uintptr_t(row) % 16) fail("misaligned ldmatrix");
    const Parcel* rows = exchange(row, 16);
    int lane = threadIdx.x % 32, outer = lane / 4, inner = lane % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto at = [&](int r, int c) -> unsigned { return ((const uint16_t*)rows[8 * matrix + r])[c]; };
        out[matrix] = transpose ? at(inner, outer) | at(inner + 1, outer) << 16 : at(outer, inner) | at(outer, inner + 1) << 16;
    }
}

// As on the hardware, the 16 products and the accumulator are summed exactly enough for their order not to matter.
void emulate_mma(float* c, const unsigned* a, const unsigned* b, bool bfloat) {
    unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Parcel* all = exchange(mine, sizeof mine);
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) {
        int col = lane % 4 * 2 + i % 2;
        double sum = 0;
        for (int k = 0; k < 16; k++) {
            auto left = (const unsigned*)all[lane / 4 * 4 + k % 8 / 2], right = (const unsigned*)all[col * 4 + k % 8 / 2];
            sum += double(widen(left[i / 2 + k / 8 * 2], k % 2, bfloat)) * widen(right[4 + k / 8], k % 2, bfloat);
        }
        c[i] = float(sum + c[i]);
    }
}

void mma_tf32_16x8x8(float* c, const unsigned* a, const unsigned* b) {
    unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Parcel* all = exchange(mine, sizeof mine);
    int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) {
        double sum = 0;
        for (int k = 0; k < 8; k++) {
            auto left = (const float*)all[lane / 4 * 4 + k % 4], right = (const float*)all[(lane % 4 * 2 + i % 2) * 4 + k % 4];
            sum += double(left[i / 2 + k / 4 * 2]) * right[4 + k / 4];
        }
        c[i] = float(sum + c[i]);
    }
}

extern "C" void run_grid(void (*entry)(void**), void** values, int blocks, int block_size, int shared_size) {
    kernel = entry, arguments = values, gridDim.x = blocks, blockDim.x = block_size, has_waited = false;
    launches++;
    for (int turn = 0; turn < blocks; turn++) {
        blockIdx.x = launches % 2 ? turn : blocks - 1 - turn;
        bool backwards = (launches / 2 + turn) % 2;
        memset(shared_bytes, 0xff, shared_size);
        for (int i = 0; i < block_size; i++) threads[i].state = READY, threads[i].exchanges = 0, threads[i].copies.clear();
        for (bool more = true; more;) {
            more = false;
            for (int first = 0; first < block_size; first += 32)
                more |= run_warp(backwards ? block_size - 32 - first : first, backwards);
        }
    }
    if (!has_waited) fail("the kernel never called wait_for_inputs");
}
