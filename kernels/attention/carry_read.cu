// Fills `earlier` (see tiles.cuh) with the keys and values that each row remembers, and zeros for the rest of their first tile.
#include "attention/carry.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
carry_read(Matrix<T> earlier, Matrix<float> cache, Matrix<int> positions, int batch, int capacity, int room) {
    Token token(room);
    wait_for_inputs();
    if (token.sequence >= batch) return;

    int past = remembered(positions[token.sequence], capacity);
    if (token.index >= ceil_div(past, 64) * 64) return;
    int back = token.index < past ? past - token.index : token.index + 1;
    set_kv(earlier[(token.sequence + 1) * room - back], token.index < past ? token.in(cache) : nullptr);
}

LAUNCH(THREADS, 0)
