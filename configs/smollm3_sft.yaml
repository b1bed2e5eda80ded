# Fine-tune SmolLM3-3B on conversations, on 8 H100s.
#   unbroken plan configs/smollm3_sft.yaml --gpus 8 --gpu h100
run_dir: runs/smollm3-sft
model:
  path: HuggingFaceTB/SmolLM3-3B
data:
  train: {path: HuggingFaceTB/smoltalk, config: all}
  eval: {path: HuggingFaceTB/smoltalk, config: all, split: test, limit: 2000}
  max_length: 8192
train:
  batch_size: 128
optimizer:
  lr: 2.0e-5
  warmup_ratio: 0.03
eval:
  every_steps: 500
  prompts: ["Why is the sky blue?"]
