run_dir: mlm
model: {path: distilbert/distilbert-base-uncased}
objective: {name: mlm}
data: {train: text.txt, holdout: 0.02, max_length: 128}
train: {batch_size: 4, max_steps: 12}
optimizer: {lr: 5.0e-5}
checkpoint: {every_steps: 5, keep: 1}
