# A tiny Llama on the prose of Python's own manual: a minute on a CPU, with no download.
#   unbroken init demo && unbroken train demo.yaml
run_dir: demo/run
model:
  path: demo/model
  init: scratch                # the folder holds only an architecture and a tokenizer
data:
  train: demo/train.jsonl
  eval: demo/eval.jsonl
  cache: demo/cache
  max_length: 64
train:
  batch_size: 18               # examples in a step, over all ranks
  micro_batch_tokens: 1024
  max_steps: 300
optimizer:
  lr: 5.0e-3
  warmup_steps: 20
checkpoint:
  every_steps: 50              # so that a kill -9 costs little; Ctrl+C saves by itself
eval:
  every_steps: 60
  every_epoch: false
  prompts: [If the class]
  max_new_tokens: 16
