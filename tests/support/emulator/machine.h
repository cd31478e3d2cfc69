// What a kernel compiled for the CPU may ask of the emulated machine.
#pragma once

struct Index {
    unsigned x;
};

using Parcel = char[32];

extern "C" {
extern bool has_waited;

void sync_warpgroup(), __syncthreads(), cluster_sync();
void fence_shared(), wgmma_begin(), wgmma_commit();
// Every lane of the warp hands in a value, and gets to see all 32.
const Parcel* exchange(const void* value, int size);

unsigned shared_address(const void* pointer);
void copy_async(void* shared, const void* global, int bytes = 16);
void commit_copies();
void finish_copies(int pending);
void emulate_ldmatrix(unsigned* out, const void* row, bool transpose);
void emulate_mma(float* c, const unsigned* a, const unsigned* b, bool bfloat);
void mma_tf32_16x8x8(float* c, const unsigned* a, const unsigned* b);
}

// What only twins use, out of the way of the kernels' own names.
namespace machine {

struct BarrierState {
    unsigned phase : 1, count : 15, pending : 15, blank : 1;  // memory that was never set up is all ones
    int bytes;
};

// What a tensor map holds. The innermost axis comes first.
struct Geometry {
    unsigned char* data;
    unsigned long long strides[5];  // bytes; the first is the element's size
    unsigned sizes[5], box[5], rank, swizzle;
};

// One side of a wgmma: described in shared memory, or else this thread's four `registers`.
struct Operand {
    float (*value)(unsigned bits);
    int size;  // of an element
    unsigned long long descriptor;
    bool k_in_row = true;
    const unsigned* registers = nullptr;
    const unsigned* places = nullptr;  // this thread's word, for a sparse left side
};

[[noreturn]] void fail(const char* why);
// Lets other threads run until holds(subject).
void wait_until(bool (*holds)(const void*), const void* subject);
void sparse_mma(float* c, const unsigned* a, unsigned places, const unsigned* b, bool bfloat);
// At the barrier's counterpart in block `rank` of the cluster, or at itself for -1.
void arrive_at_barrier(BarrierState* barrier, int rank, int bytes);

// `at` is the box's first element. Bit i of `blocks` sends it to block i of the cluster, and 0 keeps it here.
void start_load(const Geometry& map, void* shared, const int* at, int rank, BarrierState* landed, unsigned blocks);
void start_store(const Geometry& map, const void* shared, const int* at, int rank);
void commit_stores();
void finish_stores(int pending);

// c (64 x cols) += a (64 x 32 bytes, not counting a sparse one's zeros) b, or = without `accumulate`. The sums are f32, or i32 if `whole`.
void start_wgmma(void* c, int cols, Operand a, Operand b, bool whole = false, bool accumulate = true);
void finish_wgmma(int pending);

}  // namespace machine
