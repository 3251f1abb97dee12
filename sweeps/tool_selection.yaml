# How far can parallel decoding go before the model picks the wrong tool? Add dataset_data_files for your own tools.
base: ../configs/llada_instruct_gsm8k.yml
eval:
  score_metric: null
  dataset_name: tool_selection
  num_fewshot: 0
  max_tokens: 32
  exact_length: true
grid:
  task_args.tool_capacity: [4, 8, 16]
  accept_threshold: [0.5, 0.7, 0.9, 0.95]
