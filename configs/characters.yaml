# A model of 0.8M parameters on the characters of any text: a few minutes on a CPU.
#   unbroken init characters && unbroken train characters.yaml
# The size, the batches and the schedule are those of nanoGPT's run for CPUs.
run_dir: characters/run
model:
  path: characters/model
  init: scratch                # the folder holds only an architecture, and a tokenizer with a token for each byte
data:
  train: train.txt
  eval: held_out.txt
  max_length: 64               # to raise this, raise model.overrides.sliding_window too
train:
  batch_size: 12
  max_steps: 2000
  deterministic: true          # the same bits on any number of ranks
optimizer:
  lr: 1.0e-3
  min_lr_ratio: 0.1
  warmup_steps: 100
  betas: [0.9, 0.99]
  weight_decay: 0.1
checkpoint:
  every_steps: 100             # so that a kill -9 costs little; Ctrl+C saves by itself
eval:
  every_steps: 500
  every_epoch: false
