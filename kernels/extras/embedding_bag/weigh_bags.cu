// weights[bag] = 1 / its live indices, the share of a mean's gradient that each of them gets. A warp takes one bag.
#include "extras/embedding_bag/bags.cuh"

extern "C" __global__ void __launch_bounds__(256)
weigh_bags(Vector<T> weights, Vector<Id> indices, Vector<Offset> offsets, int count, int rows, int padding, int bags) {
    i64 bag = global_thread() / 32;
    wait_for_inputs();
    if (bag >= bags) return;

    int live = 0, end = start_of(bag + 1, offsets, bags, count);
    for (int place = start_of(bag, offsets, bags, count) + lane_id(); place < end; place += 32)
        live += row_of(indices[place], rows, padding) < rows;
    live = warp_reduce(live, [](int a, int b) { return a + b; });
    if (lane_id() == 0) weights[bag] = T(1) / T(larger(live, 1));
}

LAUNCH(256, 0)
