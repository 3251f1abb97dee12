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
eval:
  dataset_name: gsm8k_llada2
  max_tokens: 2048
  max_nfe: 1024
