// Copies a convolution's final state, with zeros for the tokens that came before the row's last document.
// A thread takes one value.
#include "lib/common.cuh"

extern "C" __global__ void __launch_bounds__(256)
last_document(Matrix<float> out, Matrix<float> state, Matrix<int> positions, int length, int channels, int rows, int width) {
    auto [row, col] = vector_of_thread<1>(width);
    wait_for_inputs();
    if (row >= rows) return;

    int age = (width - 1 - col) / channels;
    out[row][col] = age <= positions[row][length - 1] ? state[row][col] : 0.f;
}

LAUNCH(256, 0)
