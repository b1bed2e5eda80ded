run_dir: sft
model: {path: pretrain}
data:
  train: pairs.jsonl
  eval: held_out_pairs.jsonl
  columns: {prompt: input.messages, completion: preferred_output}
  max_length: 256
train: {batch_size: 4, max_steps: 40}
optimizer: {lr: 2.0e-3}
checkpoint: {every_steps: 10}
