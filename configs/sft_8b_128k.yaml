# Fine-tune Llama 3.1 8B on chats of up to 128k tokens, on 8 H100s. The model is gated: run `hf auth login` first.
#   unbroken plan configs/sft_8b_128k.yaml --gpus 8 --gpu h100
run_dir: runs/sft-8b-128k
model:
  path: meta-llama/Llama-3.1-8B-Instruct
data:
  train: THUDM/LongAlign-10k
  holdout: 0.005
  max_length: 131072
train:
  batch_size: 8
optimizer:
  lr: 1.0e-5
  warmup_ratio: 0.03
engine:
  context_parallel: 8          # all eight GPUs share each micro-batch's tokens
