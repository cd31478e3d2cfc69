// The loss and the scores, which share their arithmetic and so their bits.
#include "kernel.h"

struct LogSoftmax {
  float highest, total;  // of exp(logit - highest)

  LogSoftmax(const float* logits, Int width) {
    Vec tops = logits[0], shares = 0;
    EACH_VECTOR(i, n, width) tops = at_least(tops, lane_numbers() < int(n) ? load(logits + i, n) : tops);
    highest = __builtin_reduce_max(tops);
    EACH_VECTOR(i, n, width) shares += lane_numbers() < int(n) ? exp(load(logits + i, n) - highest) : Vec(0);
    total = sum(shares);
  }

  float of(float logit) const { return (logit - highest) - log(total); }
};

// Given `scales`, it replaces the logits by their gradient.
struct SoftmaxLoss {
  Rows rows;
  Floats losses, logits;
  Ints targets;
  Floats scales;

  void run(Int task) const {
    EACH_ROW(row) {
      Int target = targets.data[row];
      float* own = logits[row];
      LogSoftmax softmax(own, rows.width);
      losses.data[row] = target < 0 ? 0 : -softmax.of(own[target]);
      if (!scales) continue;
      float scale = scales.data[row];
      EACH_VECTOR(i, n, rows.width) store(own + i, exp(load(own + i, n) - softmax.highest) * (scale / softmax.total), n);
      if (target >= 0) own[target] -= scale;
    }
  }
};
KERNEL(softmax_loss, SoftmaxLoss)

struct Score {
  Rows rows;
  Ints likeliest;
  Floats logprobs, logits;
  Ints targets;

  void run(Int task) const {
    EACH_ROW(row) {
      LogSoftmax softmax(logits[row], rows.width);
      Int best = 0, target = targets.data[row];
      while (best < rows.width - 1 && logits[row][best] != softmax.highest) best++;
      likeliest.data[row] = best;
      logprobs.data[row] = target < 0 ? 0 : softmax.of(logits[row][target]);
    }
  }
};
KERNEL(score, Score)
