engine: {backend: simulated, max_model_len: 12}
eval: {dataset_name: infill, dataset_data_files: texts.txt, task_args: {hidden_tokens: 3}}
grid:
  accept_threshold: [0.2, 0.9]
  page_size: [16, 32]
include:
  - {accept_threshold: 0.5, timing: true, dataset_limit: 2}
