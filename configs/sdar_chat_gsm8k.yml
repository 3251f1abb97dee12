# SDAR 1.7B Chat. Diffulex always accepts at 0.95 for SDAR, so its speed comes from the buffer.
engine:
  model_path: JetLM/SDAR-1.7B-Chat
  model_name: sdar
  mask_token_id: 151669
  decoding_strategy: multi_bd
  block_size: 4
  buffer_size: 4
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.95}
  # For a 40 GB card. Inside the 24 GB share: 4.1 GB of weights, and 15 GB of cache for 64 requests of 2,048 tokens
  # at 115 kB each. Outside it: logits, 1.2 GB a copy for a prefill of 4,096 tokens.
  gpu_memory_utilization: 0.6
  max_num_reqs: 64
eval:
  dataset_name: gsm8k_sdar
  max_tokens: 1024
  max_nfe: 1024
