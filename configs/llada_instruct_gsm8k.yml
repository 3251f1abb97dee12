# LLaDA 8B Instruct with the D2F adapter, on GSM8K through its chat template.
engine:
  model_path: GSAI-ML/LLaDA-8B-Instruct
  model_name: llada
  mask_token_id: 126336
  decoding_strategy: d2f
  block_size: 32
  buffer_size: 4
  use_lora: true
  lora_path: SJTU-Deng-Lab/D2F_LLaDA_Instruct_8B_Lora
  decoding_thresholds: {add_block_threshold: 0.1, semi_complete_threshold: 0.9, accept_threshold: 0.9}
  # For a 40 GB card. Inside the 28 GB share: 16 GB of weights, and 10.7 GB of cache for 10 requests of 2,048 tokens
  # at 524 kB each. Outside it: logits, 1 GB a copy for a prefill of 4,096 tokens.
  gpu_memory_utilization: 0.7
  max_num_reqs: 10
eval:
  dataset_name: gsm8k
  num_fewshot: 4
  apply_chat_template: true
  max_tokens: 512
  max_nfe: 1024
  score_metric: exact_match,flexible-extract   # strict-match would measure whether a chat model writes "#### 18"
