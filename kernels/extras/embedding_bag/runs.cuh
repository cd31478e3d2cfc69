// Once sorted, a row's entries are neighbours. They are added up in runs of RUN, counted from the row's first entry.
// A row with one run goes straight to the gradient. A long row leaves each run's sum in a slot, and add_runs adds those.
//
// Cut the entries into stretches of RUN. In each, at most one long row starts, and at most one run that is not its
// row's first. So two slots for each stretch are enough, and no slot needs to be handed out.
#pragma once
#include "extras/embedding_bag/bags.cuh"

// For a run of the long row that starts in this stretch.
inline int slot_of(int stretch, int run) { return 2 * (stretch + run) + (run == 0); }

// What follows an entry: its run's slot, or one of these.
constexpr int GOES_ON = -1, ENDS_ROW = -2;
