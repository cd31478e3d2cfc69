// The reverse of pack_codes. A field of 3, which no code packs to, gives 0. A thread makes one code.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256) unpack_codes(Vector<i8> codes, Vector<u8> packed, int count) {
    i64 bit = global_thread() * BITS;
    wait_for_inputs();
    if (global_thread() >= count) return;

    int field = (packed[bit / 8] >> bit % 8) % (1 << BITS);
    codes[global_thread()] = (field == BITS) - (field == 0);
}

LAUNCH(256, 0)
