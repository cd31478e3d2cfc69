// A thread takes one output and writes its squared error; a target that is NaN has none.
// Given a weight, it also writes the gradient of that error * weight * loss_scale.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
squared_error(Matrix<float> losses, Matrix<T> d_outputs, Matrix<float> outputs, Matrix<float> targets, Vector<float> weight,
              Vector<float> loss_scale, int rows, int width) {
    auto [row, col] = vector_of_thread<1>(width);
    wait_for_inputs();
    if (row >= rows) return;

    float target = targets[row][col], error = target == target ? outputs[row][col] - target : 0.f;
    losses[row][col] = error * error;
    if (weight) d_outputs[row][col] = narrow<T>(2.f * error * weight[0] * loss_scale[0]);
}

LAUNCH(256, 0)
