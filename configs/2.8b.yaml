# 52 billion tokens, in steps of half a million.
extends: 130m.yaml
model: {d_model: 2560, n_layer: 64}
train: {steps: 100000, batch_size: 4, accumulate: 64}
optim: {lr: 8e-4}
