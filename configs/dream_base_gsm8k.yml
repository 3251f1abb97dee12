# Dream 7B with the D2F adapter, on 4-shot GSM8K, as in the D2F paper.
engine:
  model_path: Dream-org/Dream-v0-Base-7B
  model_name: dream
  decoding_strategy: d2f
  use_lora: true
  lora_path: SJTU-Deng-Lab/D2F_Dream_Base_7B_Lora
  block_size: 32
  buffer_size: 4
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.95, accept_threshold: 0.9}
  # For a 40 GB card. Inside the 24 GB share: 15.2 GB of weights, and 3.8 GB of cache for 32 requests of 2,048 tokens
  # at 57 kB each. Outside it: logits, 1.2 GB a copy for 32 windows of 128 tokens.
  gpu_memory_utilization: 0.6
  max_num_reqs: 32
eval:
  dataset_name: gsm8k
  num_fewshot: 4
  max_tokens: 512
  add_bos_token: true   # as in D2F's evaluation scripts
  score_metric: exact_match,strict-match   # a base model ends with "#### 18", like its examples
