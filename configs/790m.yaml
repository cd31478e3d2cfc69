# 15 billion tokens, in steps of half a million.
extends: 130m.yaml
model: {d_model: 1536, n_layer: 48}
train: {steps: 29000, batch_size: 8, accumulate: 32}
optim: {lr: 1.25e-3}
