# Train a reward model on pairs of a chosen and a rejected answer. To follow sft, add model.path=runs/sft.
#   unbroken train configs/reward.yaml data.train=pairs.jsonl
run_dir: runs/reward
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
objective:
  name: reward
  center_rewards_coefficient: 0.01
data:
  train: data/pairs.jsonl
  holdout: 0.05
train:
  batch_size: 32
