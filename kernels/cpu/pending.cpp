// Only a state that a GPU wrote has pending tokens. This notices them, and leaves them to the reference.
#include "kernel.h"

// A sequence's marks are `count` runs of `width` values, `step` apart.
struct IfMarked {
  Batch batch;
  Int sequences;
  Floats marks;
  Int count, step, width;
  void (*call)();

  void run(Int) const {
    Words found = 0;
    for (Int sequence = 0; sequence < sequences; sequence++) {
      for (Int run = 0; run < count && batch.positions[sequence][0] >= 0; run++) {
        EACH_VECTOR(i, n, width) found |= Words(load(marks[batch.slot(sequence)] + run * step + i, n));
      }
    }
    if (__builtin_reduce_or(found)) call();
  }
};
KERNEL(if_marked, IfMarked)
