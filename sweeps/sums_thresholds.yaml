# The 135 cases of thresholds.yaml on Diffulex, with the small model that ships with raybench.
engine:
  model_path: raybench/sums
  model_name: llada
  decoding_strategy: multi_bd
  mask_token_id: 2
  block_size: 32
eval:
  dataset_name: sums
  exact_length: true
grid:
  add_block_threshold: {start: 0.1, stop: 0.9, step: 0.2}
  semi_complete_threshold: [0.85, 0.9, 0.95]
  accept_threshold: [0.85, 0.9, 0.95]
  buffer_size: [1, 2, 4]
reference: {accept_threshold: 0.95, buffer_size: 1}
