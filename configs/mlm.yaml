# Adapt an encoder to your own text with masked language modelling.
#   unbroken train configs/mlm.yaml data.train=corpus.txt
run_dir: runs/mlm
model:
  path: distilbert/distilbert-base-uncased
objective:
  name: mlm
data:
  train: data/train.txt
  max_length: 512
train:
  batch_size: 32
  epochs: 3
optimizer:
  lr: 5.0e-5
  weight_decay: 0.01
  schedule: linear
  warmup_ratio: 0.06
