// What a kernel compiled for the CPU may ask of the emulated machine.
#pragma once

struct Index {
    unsigned x;
};

using Parcel = char[32];

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* dynamic_shared;
extern bool has_waited;

void __syncthreads();
// Every lane of the warp hands in a value, and gets to see all 32.
const Parcel* exchange(const void* value, int size);

void copy_async(void* shared, const void* global, int bytes = 16);
void commit_copies();
void finish_copies(int pending);
void emulate_ldmatrix(unsigned* out, const void* row, bool transpose);
void emulate_mma(float* c, const unsigned* a, const unsigned* b, bool bfloat);
void mma_tf32_16x8x8(float* c, const unsigned* a, const unsigned* b);
}
