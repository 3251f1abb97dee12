# The full grid behind distilbert.parquet. `python -m benchmarks.search.record` runs it and writes that table.
engine:
  backend: torch
  model_path: distilbert/distilbert-base-uncased
  buffer_size: 1
eval:
  dataset_name: infill
  dataset_limit: 400
  task_args: {field: question, hidden_tokens: 6}
grid:
  accept_threshold: {start: 0.0, stop: 0.95, step: 0.05}
  block_size: [2, 3, 6]
reference: {accept_threshold: 0.95, block_size: 6}
resources: {device: cpu, engines: 1}
