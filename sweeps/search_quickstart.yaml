# DistilBERT on the CPU: the fastest threshold and block size that stay within 2 points of careful decoding.
engine:
  backend: torch
  model_path: distilbert/distilbert-base-uncased
eval:
  dataset_name: infill
reference: {accept_threshold: 0.9, block_size: 16, buffer_size: 1}
search:
  within: 2
  space:
    accept_threshold: {quniform: [0.02, 0.9, 0.02]}
    block_size: {choice: [4, 8, 16]}
    buffer_size: {choice: [1, 2]}
  budget: {trials: 32}
