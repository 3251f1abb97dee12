# LLaDA 8B Instruct with its own sampler, one token a forward, on GSM8K as in Fast-dLLM's scripts.
engine:
  backend: torch
  model_path: GSAI-ML/LLaDA-8B-Instruct
  model_name: llada
  mask_token_id: 126336
  decoding_strategy: full
  block_size: 32
  accept_rule: schedule
eval:
  dataset_name: gsm8k
  num_fewshot: 5
  apply_chat_template: true
  fewshot_as_multiturn: false   # the examples and the question are one message
  max_tokens: 256
  score_metric: exact_match,flexible-extract
