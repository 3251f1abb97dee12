# The grids behind sums_8.parquet and sums_32.parquet, which `python -m benchmarks.search.record_sums` writes.
engine:
  backend: torch
  model_path: raybench/sums
  model_name: llada
  decoding_strategy: multi_bd
  mask_token_id: 2
  block_size: 32
eval:
  dataset_name: sums
  task_args: {documents: 2000}
  exact_length: true
grid:
  accept_threshold: [0.7, 0.8, 0.85, 0.9, 0.95, 0.99]
  buffer_size: [1, 2, 4]
  add_block_threshold: [0.1, 0.3, 0.7]
  semi_complete_threshold: [0.5, 0.75, 0.95]
reference: {accept_threshold: 0.99, buffer_size: 1}
resources: {device: cpu, engines: 1}
