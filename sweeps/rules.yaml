# The built-in acceptance rules and two of your own against each other, on the model that ships with raybench.
# Each case keeps only the settings that its rule reads, so this is a sum of 40 cases and no product.
engine:
  backend: torch
  model_path: raybench/sums
  model_name: llada
  decoding_strategy: multi_bd
  mask_token_id: 2
  block_size: 32
  buffer_size: 1
eval:
  dataset_name: sums
  dataset_limit: 400
  exact_length: true
grid:
  accept_threshold: [0.5, 0.7, 0.8, 0.9, 0.99]
  rule_args.k: [1, 2, 3, 4, 6]
  rule_args.f: [0.2, 0.5, 1, 1.5, 2.5]
  rule_args.gamma: [0.03, 0.1, 0.3, 1, 2]
  rule_args.tau: [0.1, 0.3, 0.5, 0.7, 0.9]
  accept_rule:
    [threshold, top_k, factor, margin, entropy, entropy_bound, own_rules.py:steady, own_rules.py:second_thoughts]
reference: {accept_rule: threshold, accept_threshold: 0.99}
