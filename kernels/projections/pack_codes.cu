// Codes as fields of BITS bits, the first in the lowest: 1 bit says code > 0, and 2 bits hold its sign + 1.
// A thread makes one byte. Fields beyond the last code are 0.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) pack_codes(Vector<u8> packed, Vector<i8> codes, int count) {
    i64 first = global_thread() * (8 / BITS);
    wait_for_inputs();
    if (first >= count) return;

    int byte = 0;
    UNROLL for (int i = 0; i < 8 / BITS; i++) {
        int code = first + i < count ? codes[first + i] : -1;
        byte |= ((code > 0) + (BITS == 2 && code >= 0)) << BITS * i;
    }
    packed[global_thread()] = byte;
}

LAUNCH(256, 0)
