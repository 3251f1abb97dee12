# Fast-dLLM's main table on a small model that ships with raybench: each cache, with and without parallel decoding.
engine:
  backend: torch
  model_path: raybench/sums-full
  model_name: llada
  block_size: 32
  accept_threshold: 0.9
eval:
  dataset_name: sums
  dataset_limit: 160
  max_tokens: 128
grid:
  decoding_strategy: [full, prefix_cache, dual_cache]
  accept_rule: [schedule, threshold]
reference: {decoding_strategy: full, accept_rule: schedule}
