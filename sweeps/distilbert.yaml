# DistilBERT as a masked diffusion decoder, on the CPU: how many hidden tokens come back, and at how many per forward?
engine:
  backend: torch
  model_path: distilbert/distilbert-base-uncased
  buffer_size: 1
eval:
  dataset_name: infill
  task_args: {hidden_tokens: 12}
grid:
  accept_threshold: [0.0, 0.05, 0.1, 0.2, 0.35, 0.6]
  block_size: [6, 12]
reference: {accept_threshold: 0.6, block_size: 12}
