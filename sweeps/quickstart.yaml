# A small block-diffusion model that ships with raybench, on the word problems that it was trained for.
# With Diffulex installed, the same file runs with --set backend=diffulex.
engine:
  backend: torch
  model_path: raybench/sums
  model_name: llada
  decoding_strategy: multi_bd
  mask_token_id: 2
  buffer_size: 1
eval:
  dataset_name: sums
  dataset_limit: 200
  exact_length: true
grid:
  accept_threshold: [0.7, 0.8, 0.9, 0.95, 0.99, 1]
  block_size: [8, 32]
reference: {accept_threshold: 1, block_size: 8}    # one token a forward
