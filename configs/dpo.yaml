# Teaches a model to prefer each record's `chosen` reply to its `rejected` one. Add init=MODEL and data.path=FILE.
# To train every weight, add finetune.lora_rank=0 and optim.lr=1e-6.
extends: sft.yaml

dpo:
  beta: 0.1

train:
  epochs: 1
  batch_size: 1
  seq_len: 4096  # a pair shares a row

optim:
  lr: 2e-5
