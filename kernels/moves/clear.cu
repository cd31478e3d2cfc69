// Fills `count` times 16 bytes with zeros.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) clear(Vector<uint4> out, int count) {
    wait_for_inputs();
    if (global_thread() < count) out[global_thread()] = {};
}

LAUNCH(256, 0)
