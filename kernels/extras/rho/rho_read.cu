// y = reads rho + scores v for one chunk and 64 columns, by a warpgroup. With the roles swapped, that is dv.
// Each head of the result is the sum over `summed` heads, which is all of them for the gradient of a shared v.
#include "extras/rho/rho.cuh"

constexpr int STAGES = sizeof(T) == 2 ? 3 : 2, TERMS = ROW_TILES + 1;

struct SharedStorage {
    Shared left[STAGES], right[STAGES];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 ? 4 : 2)
rho_read(Matrix<T> y, Vector<T> reads, Vector<T> states, Vector<T> scores, Matrix<T> v, Vector<int> positions, int length,
         int value_step, int summed) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int block = gridDim.x - 1 - blockIdx.x;  // what the walk wrote last is still in L2
    int strip = block % STRIPS, heads = HEADS / summed;
    wait_for_inputs();
    Chunk own = Chunk::numbered(block / STRIPS / heads, block / STRIPS % heads, positions, length);

    Tile sum = {};
    pipeline<STAGES>(
        summed * TERMS,
        [&](int i, int s) {
            Chunk chunk = own;
            chunk.head += i / TERMS, chunk.index += i / TERMS;
            if (int tile = i % TERMS; tile < ROW_TILES) {
                load_async<WARPGROUP>(memory.left[s], chunk.operand(reads, tile));
                load_async<WARPGROUP>(memory.right[s], chunk.state(states, tile, strip));
            } else {
                load_async<WARPGROUP>(memory.left[s], chunk.scores(scores));
                load_async<WARPGROUP>(memory.right[s], chunk.values(v, value_step, strip));
            }
        },
        [&](int, int s) { add_ab(sum, memory.left[s], memory.right[s]); });
    store(own.values(y, WIDTH, strip, true), sum);
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
