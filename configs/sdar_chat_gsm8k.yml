# SDAR 1.7B Chat. Diffulex always accepts at 0.95 for SDAR, so its speed comes from the buffer.
engine:
  model_path: JetLM/SDAR-1.7B-Chat
  model_name: sdar
  mask_token_id: 151669
  decoding_strategy: multi_bd
  block_size: 4
  buffer_size: 4
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.95}
eval:
  dataset_name: gsm8k_sdar
  max_tokens: 1024
  max_nfe: 1024
