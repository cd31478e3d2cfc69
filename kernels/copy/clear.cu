// Fills `size` bytes with zeros. A thread takes 16.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) clear(Vector<u8> out, i64 size) {
    i64 first = 16 * global_thread();
    wait_for_inputs();
    if (first + 16 <= size) *reinterpret_cast<uint4*>(out + first) = {};
    else for (i64 i = first; i < size; i++) out[i] = 0;
}

LAUNCH(256, 0)
