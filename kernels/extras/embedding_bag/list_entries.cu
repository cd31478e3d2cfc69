// The entry of each index, a thread for each. Its bag is the last that starts at or before it, found by bisection.
// With no `offsets`, it is a bag of its own.
#include "extras/embedding_bag/bags.cuh"

extern "C" __global__ void __launch_bounds__(256)
list_entries(Vector<Entry> entries, Vector<Id> indices, Vector<Offset> offsets, int count, int rows, int padding, int bags) {
    int place = global_thread();
    wait_for_inputs();
    if (place >= count) return;

    int row = row_of(indices[place], rows, padding), low = 0, high = offsets ? bags : 0;
    while (low < high) {
        int middle = (low + high) / 2;
        if (offsets[middle] <= place) low = middle + 1;
        else high = middle;
    }
    int bag = offsets ? low - 1 : place;
    entries[place] = bag < 0 ? Entry{rows, 0} : Entry{row, bag};
}

LAUNCH(256, 0)
