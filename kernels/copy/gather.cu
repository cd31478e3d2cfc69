// Fills a vector with the elements of an array of AXES axes and any strides, in order. A thread takes one.
#include "lib/common.cuh"

struct Axes {  // the innermost first
    i64 sizes[6], strides[6];
};

extern "C" __global__ void __launch_bounds__(256) gather(Vector<T> out, Vector<T> array, Axes axes) {
    i64 rest = global_thread(), place = 0;
    UNROLL for (int axis = 0; axis < AXES; axis++) {
        place += rest % axes.sizes[axis] * axes.strides[axis];
        rest /= axes.sizes[axis];
    }
    wait_for_inputs();
    if (rest == 0) out[global_thread()] = array[place];
}

LAUNCH(256, 0)
