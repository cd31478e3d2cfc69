// Finds the runs among sorted entries. A thread takes one entry, and notes what follows it in `marks`.
// `firsts` gets, for each window of WINDOW entries, where the first run starts that no earlier window has begun.
// `run_counts` gets, for each whole stretch, the runs of the long row that starts in it, or 0.
#include "extras/embedding_bag/runs.cuh"

// The last of 0, 1, 2... for which something holds, found by doubling the stride and then halving it.
template <class Holds> inline int last_where(Holds holds) {
    int last = 0, stride = 1;
    for (; holds(last + stride); stride *= 2) last += stride;
    for (stride /= 2; stride > 0; stride /= 2) last += holds(last + stride) ? stride : 0;
    return last;
}

extern "C" __global__ void __launch_bounds__(256)
mark_runs(Vector<int> marks, Vector<int> firsts, Vector<int> run_counts, Vector<Entry> entries, int count, int rows) {
    int place = global_thread();
    wait_for_inputs();
    if (place >= count) return;

    int row = entries[place].row;
    auto same = [&](i64 other) { return row < rows && other >= 0 && other < count && entries[other].row == row; };
    int rank = last_where([&](int back) { return same(place - back); }), start = place - rank, left = RUN - rank % RUN;
    bool is_long = same(start + RUN), ends = row < rows && (left == 1 || !same(place + 1));
    marks[place] = !ends ? GOES_ON : is_long ? slot_of(start / RUN, rank / RUN) : ENDS_ROW;

    if (place == 0) firsts[ceil_div(count, WINDOW)] = count;
    if (place % WINDOW == 0)
        firsts[place / WINDOW] = left == RUN ? place : place + 1 + last_where([&](int on) { return on < left && same(place + on); });
    if (place % RUN == RUN - 1)
        run_counts[place / RUN] = is_long && rank < RUN ? 1 + last_where([&](int run) { return same(start + i64(run) * RUN); }) : 0;
}

LAUNCH(256, 0)
