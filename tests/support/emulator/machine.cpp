// Runs a kernel's clusters one at a time, with a fibre for each thread. A warp, a warpgroup and a block each run as
// far as they can before the next, so a missing barrier gives a wrong result; launches and clusters alternate the
// order. Shared memory starts as NaN, and an asynchronous copy leaves NaN until it is waited for.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

using namespace machine;

Index threadIdx, blockIdx, blockDim, gridDim;
unsigned char* dynamic_shared;
bool has_waited;

void machine::fail(const char* why) {
    fprintf(stderr, "emulator: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
    abort();
}

namespace {

// A thread is READY, or waits for the others of its WARP, WARPGROUP, BLOCK or CLUSTER, or for a CONDITION.
enum State { READY, WARP, WARPGROUP, BLOCK, CLUSTER, CONDITION, DONE };

struct Copy {
    void* to;
    const void* from;
    int bytes, group;
};

using Place = void* [5];  // for the compiler's own setjmp, which saves less than the library's

struct Thread {
    Place place;
    bool started;
    State state;
    bool (*holds)(const void*);
    const void* subject;
    int exchanges, groups;
    std::vector<Copy> copies;
};

constexpr int STACK = 256 << 10, SHARED = 256 << 10, MAX_BLOCKS = 4, MAX_THREADS = MAX_BLOCKS * 1024;
Thread threads[MAX_THREADS];  // of the cluster, block after block
alignas(1024) unsigned char shared_bytes[MAX_BLOCKS][SHARED];
alignas(32) Parcel parcels[MAX_THREADS / 32][2][32];
Place scheduler;
void (*kernel)(void**);
void** arguments;
int current, rank, first_block, cluster_size, shared_size;
unsigned launches;
bool backwards;

// In hopper.cpp.
void begin_cluster(), end_cluster(), apply_fence();
bool land_a_load();

// The optimiser must assume nothing about these three: other fibres run before they return.
[[gnu::noipa]] void jump(Place& to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void pause(State state) {
    threads[current].state = state;
    if (!__builtin_setjmp(threads[current].place)) jump(scheduler);
}

void live() {
    for (;; pause(DONE)) kernel(arguments);
}

void select(int index) {
    current = index, rank = index / blockDim.x, threadIdx.x = index % blockDim.x;
    blockIdx.x = first_block + rank, dynamic_shared = shared_bytes[rank];
}

[[gnu::noipa]] void resume(int index) {
    select(index);
    if (__builtin_setjmp(scheduler)) return;
    if (threads[index].started) jump(threads[index].place);
    threads[index].started = true;
    ucontext_t* context = new ucontext_t;
    getcontext(context);
    context->uc_stack.ss_sp = malloc(STACK), context->uc_stack.ss_size = STACK - index % 32 * 640;  // in different cache sets
    makecontext(context, live, 0);
    setcontext(context);
}

int count(State state, int first, int size) {
    int found = 0;
    for (int i = first; i < first + size; i++) found += threads[i].state == state;
    return found;
}

// Lets a group's threads go on if all that are left have met.
bool release(State group, int first, int size) {
    int met = count(group, first, size);
    if (met == 0 || (met < size && met + count(DONE, first, size) < size)) return false;
    if (group == WARP && met < size) fail("only part of a warp reached a collective instruction");
    for (int i = first; i < first + size; i++)
        if (threads[i].state == group) threads[i].state = READY;
    return true;
}

bool step(int index) {
    Thread& thread = threads[index];
    bool ready = thread.state == READY || (thread.state == CONDITION && thread.holds(thread.subject));
    if (ready) resume(index);
    return ready;
}

// Runs a group's threads until they wait for something outside it, and says whether any moved.
bool run(State group, int first, int size) {
    int each = group == WARP ? 1 : group == WARPGROUP ? 32 : group == BLOCK ? 128 : blockDim.x, parts = (size + each - 1) / each;
    for (bool ever = false;; ever = true) {
        bool moved = false;
        for (int i = 0; i < parts; i++) {
            int offset = (backwards ? parts - 1 - i : i) * each, left = size - offset;
            moved |= group == WARP ? step(first + offset) : run(State(group - 1), first + offset, left < each ? left : each);
        }
        if (group == WARP) apply_fence();
        if (!release(group, first, size) && !moved) return ever;
    }
}

void check_for_deadlock(int size) {
    const char* names[] = {"", "its warp", "its warpgroup", "its block", "its cluster", "an mbarrier"};
    if (count(DONE, 0, size) == size) return;
    for (int i = 0; i < size; i++) {
        State state = threads[i].state;
        if (state == DONE || (i % blockDim.x && state == threads[i - 1].state)) continue;
        select(i);
        fprintf(stderr, "emulator: block %u, from thread %u on, waits for %s\n", blockIdx.x, threadIdx.x, names[state]);
    }
    fail("deadlock");
}

float widen(unsigned word, int half, bool bfloat) {
    uint16_t bits = word >> 16 * half;
    return bfloat ? __builtin_bit_cast(float, uint32_t(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

bool is_first_to_go_on() { return current % 32 == (backwards ? 31 : 0); }

// c (16 x 8) += a b. Each lane holds some of both, and `at(word, k)` takes a value from its word.
// As on the hardware, the products and the accumulator are summed exactly enough for their order not to matter.
template <int DEPTH, class Value> void mma(float* c, const unsigned* a, const unsigned* b, Value at) {
    static double sums[MAX_THREADS / 32][16][8];
    unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const Parcel* all = exchange(mine, sizeof mine);
    auto& sum = sums[current / 32];
    if (is_first_to_go_on()) {
        double total[16][8] = {};
        for (int k = 0; k < DEPTH; k++) {
            int owner = k / (DEPTH / 8) % 4, late = k / (DEPTH / 2);
            auto value = [&](int line, int word) { return at(((const unsigned*)all[line * 4 + owner])[word], k); };
            double right[8];
            for (int col = 0; col < 8; col++) right[col] = value(col, 4 + late);
            for (int row = 0; row < 16; row++) {
                double left = value(row % 8, row / 8 + 2 * late);
                for (int col = 0; col < 8; col++) total[row][col] += left * right[col];
            }
        }
        memcpy(sum, total, sizeof total);
    }
    for (int i = 0, lane = current % 32; i < 4; i++) c[i] = float(sum[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] + c[i]);
}

// The column of a sparse row's value i, from the words of all lanes.
int kept_column(const unsigned* places, int row, int i) {
    unsigned pair = places[row % 8 * 4 + i / 8] >> row / 8 * 16 + i % 8 / 2 * 4 & 15;
    if (pair % 4 >= pair / 4) fail("sparse places that do not ascend");
    return i / 2 * 4 + (i % 2 ? pair / 4 : pair % 4);
}

}  // namespace

void sync_warpgroup() { pause(WARPGROUP); }
void __syncthreads() { pause(BLOCK); }
void cluster_sync() { pause(CLUSTER); }

void machine::wait_until(bool (*holds)(const void*), const void* subject) {
    threads[current].holds = holds, threads[current].subject = subject;
    if (!holds(subject)) pause(CONDITION);
}

const Parcel* exchange(const void* value, int size) {
    Parcel* all = parcels[current / 32][threads[current].exchanges++ % 2];
    if (size) memcpy(all[current % 32], value, size);
    pause(WARP);
    return all;
}

unsigned shared_address(const void* pointer) {
    uintptr_t offset = uintptr_t(pointer) - uintptr_t(dynamic_shared);
    if (offset > shared_size) fail("an address outside dynamic shared memory");
    return offset;
}

void copy_async(void* shared, const void* global, int bytes) {
    if (uintptr_t(shared) % 16 || uintptr_t(global) % 16) fail("misaligned asynchronous copy");
    memset(shared, 0xff, 16);
    threads[current].copies.push_back({shared, global, bytes, threads[current].groups});
}

void commit_copies() { threads[current].groups++; }

void finish_copies(int pending) {
    Thread& thread = threads[current];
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

void emulate_mma(float* c, const unsigned* a, const unsigned* b, bool bfloat) {
    mma<16>(c, a, b, [&](unsigned word, int k) { return widen(word, k % 2, bfloat); });
}

void machine::sparse_mma(float* c, const unsigned* a, unsigned word, const unsigned* b, bool bfloat) {
    unsigned places[32], mine[8] = {a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
    const Parcel* all = exchange(&word, 4);
    for (int lane = 0; lane < 32; lane++) memcpy(places + lane, all[lane], 4);
    all = exchange(mine, sizeof mine);
    for (int i = 0, lane = threadIdx.x % 32; i < 4; i++) {
        int row = lane / 4 + i / 2 * 8, col = lane % 4 * 2 + i % 2;
        double sum = 0;
        for (int j = 0; j < 16; j++) {
            int k = kept_column(places, row, j);
            auto left = (const unsigned*)all[lane / 4 * 4 + j % 8 / 2], right = (const unsigned*)all[col * 4 + k % 8 / 2];
            sum += double(widen(left[i / 2 + j / 8 * 2], j % 2, bfloat)) * widen(right[4 + k / 8], k % 2, bfloat);
        }
        c[i] = float(sum + c[i]);
    }
}

void mma_tf32_16x8x8(float* c, const unsigned* a, const unsigned* b) {
    mma<8>(c, a, b, [](unsigned word, int) { return __builtin_bit_cast(float, word); });
}

extern "C" void run_grid(void (*entry)(void**), void** values, int blocks, int block_size, int shared, int cluster) {
    kernel = entry, arguments = values, gridDim.x = blocks, blockDim.x = block_size, has_waited = false;
    shared_size = shared, cluster_size = cluster, launches++;
    if (cluster > MAX_BLOCKS || blocks % cluster) fail("the grid is not made of whole clusters of up to four");
    for (int turn = 0, size = cluster * block_size; turn < blocks / cluster; turn++) {
        first_block = launches % 2 ? turn * cluster : blocks - (turn + 1) * cluster;
        backwards = (launches / 2 + turn) % 2;
        for (int i = 0; i < cluster; i++) memset(shared_bytes[i], 0xff, shared_size);
        for (int i = 0; i < size; i++) threads[i].state = READY, threads[i].exchanges = 0, threads[i].copies.clear();
        begin_cluster();
        do run(CLUSTER, 0, size);
        while (land_a_load());
        check_for_deadlock(size);
        end_cluster();
    }
    if (!has_waited) fail("the kernel never called wait_for_inputs");
}

#include "hopper.cpp"
