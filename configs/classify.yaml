# Train a classifier on rows with a text and a label. To follow mlm, add model.path=runs/mlm.
#   unbroken train configs/classify.yaml data.train=reviews.csv
run_dir: runs/classify
model:
  path: distilbert/distilbert-base-uncased
objective:
  name: classify
data:
  train: data/labelled.jsonl
  holdout: 0.1
train:
  batch_size: 32
  epochs: 3
checkpoint:
  keep_best: eval_macro_f1
export:
  checkpoint: best
