# Fast-dLLM v2 7B under multi_bd, the strategy whose thresholds change on a live engine.
engine:
  model_path: Efficient-Large-Model/Fast_dLLM_v2_7B
  model_name: fast_dllm_v2
  mask_token_id: 151665
  decoding_strategy: multi_bd
  block_size: 32
  buffer_size: 2
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.9}
eval:
  dataset_name: gsm8k_diffulex
  max_tokens: 1024
  max_nfe: 1024
