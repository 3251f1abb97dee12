# Dream 7B with its own sampler, on GSM8K as in Fast-dLLM's scripts: one block, and as many steps as tokens.
engine:
  backend: torch
  model_path: Dream-org/Dream-v0-Base-7B
  model_name: dream
  decoding_strategy: full
  block_size: 256
  accept_rule: schedule
  rule_args: {by: entropy}
eval:
  dataset_name: gsm8k
  num_fewshot: 5
  max_tokens: 256
  add_bos_token: true
  score_metric: exact_match,flexible-extract
