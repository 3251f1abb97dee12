# LLaDA2.0-mini on diffulex_bench's own GSM8K task, whose prompt has the chat markup written in.
engine:
  model_path: inclusionAI/LLaDA2.0-mini
  model_name: llada2_mini
  mask_token_id: 156895
  decoding_strategy: multi_bd
  block_size: 32
  buffer_size: 2
  max_model_len: 4096
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.95}
  # A tight fit on a 40 GB card. Inside the 35 GB share: 32.5 GB of weights, and 1.3 GB of cache for 8 requests of
  # 4,096 tokens at 41 kB each. Outside it: logits, 1.3 GB a copy for a prefill of 4,096 tokens.
  gpu_memory_utilization: 0.875
  max_num_reqs: 8
eval:
  dataset_name: gsm8k_llada2
  max_tokens: 2048
  max_nfe: 1024
