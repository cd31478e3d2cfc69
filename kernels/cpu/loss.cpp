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

struct CrossEntropy {
  Rows rows;
  Floats losses, d_logits, logits;
  Ints targets;
  Floats weight, loss_scale;

  void run(Int task) const {
    EACH_ROW(row) {
      Int target = targets.data[row];
      if (target < 0) {
        losses.data[row] = 0;
        if (d_logits) clear(d_logits[row], rows.width);
        continue;
      }
      LogSoftmax softmax(logits[row], rows.width);
      losses.data[row] = -softmax.of(logits[row][target]);
      if (!d_logits) continue;
      float factor = *weight.data * *loss_scale.data;
      EACH_VECTOR(i, n, rows.width) {
        store(d_logits[row] + i, exp(load(logits[row] + i, n) - softmax.highest) * (factor / softmax.total), n);
      }
      d_logits[row][target] -= factor;
    }
  }
};
KERNEL(cross_entropy, CrossEntropy)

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
