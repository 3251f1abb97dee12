# Fast-dLLM v2 7B under multi_bd, the strategy whose thresholds change on a live engine.
engine:
  model_path: Efficient-Large-Model/Fast_dLLM_v2_7B
  model_name: fast_dllm_v2
  mask_token_id: 151665
  decoding_strategy: multi_bd
  block_size: 32
  buffer_size: 2
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.9}
  # For a 40 GB card. Inside the 24 GB share: 15.2 GB of weights, and 3.8 GB of cache for 32 requests of 2,048 tokens
  # at 57 kB each. Outside it: logits, 1.2 GB a copy for a prefill of 4,096 tokens.
  gpu_memory_utilization: 0.6
  max_num_reqs: 32
eval:
  dataset_name: gsm8k_diffulex
  max_tokens: 1024
  max_nfe: 1024
