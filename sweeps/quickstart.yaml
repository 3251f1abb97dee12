# DistilBERT as a masked diffusion decoder, on the CPU: how many hidden tokens come back, and at how many per forward?
engine:
  backend: torch
  model_path: distilbert/distilbert-base-uncased
eval:
  dataset_name: infill
grid:
  accept_threshold: [0.05, 0.15, 0.3, 0.5, 0.7, 0.9]
  block_size: [8, 16]
  buffer_size: [1, 2]
reference: {accept_threshold: 0.9, block_size: 16, buffer_size: 1}
