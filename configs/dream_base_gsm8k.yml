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
eval:
  dataset_name: gsm8k
  num_fewshot: 4
  max_tokens: 512
