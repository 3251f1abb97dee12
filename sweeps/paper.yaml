# Two models on two tasks, on the CPU. docs/results.md takes it to a LaTeX table and a PDF figure.
engine:
  backend: torch
  buffer_size: 1
eval:
  dataset_name: [infill, sequences]
  include_path: tasks
  dataset_limit: 32
per_task:
  infill: {task_args: {hidden_tokens: 6}}
  sequences: {max_tokens: 6, ignore_eos: true}
grid:
  model_path: [distilbert/distilbert-base-uncased, google-bert/bert-base-uncased]
  accept_threshold: [0.0, 0.3, 0.6, 1.0]
reference: {accept_threshold: 1.0}
