# Teach a small model a larger one's next-token distributions. Both need the same tokens.
#   unbroken train configs/distill.yaml data.train=chats.jsonl
run_dir: runs/distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
  # teacher_quantize: nf4
data:
  train: data/chats.jsonl
  holdout: 0.02
train:
  batch_size: 32
