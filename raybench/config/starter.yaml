# yaml-language-server: $schema=raybench.schema.json
#
#   raybench plan sweep.yaml                       check it, and list its cases
#   raybench run sweep.yaml --out results/sweep    run it; the same command resumes
#   raybench best results/sweep --within 2         the fastest case safely within 2 points of the reference

# base: my_config.yml          # a diffulex_bench config, which `engine` and `eval` override

engine:
  backend: torch               # runs anywhere; the default, diffulex, needs Diffulex and a GPU
  model_path: distilbert/distilbert-base-uncased    # a hub id, or a folder relative to this file

eval:
  dataset_name: infill         # or any lm-eval generate_until task, such as gsm8k
  dataset_limit: 16            # raise it later: only the new documents are generated
  task_args: {hidden_tokens: 8}

grid:                          # every combination is a case
  accept_threshold: [0.05, 0.15, 0.3, 0.9]          # or {start: 0.1, stop: 0.9, step: 0.2}
  block_size: [4, 8]

# exclude:
#   - {accept_threshold: 0.05, block_size: 4}
# include:
#   - {accept_threshold: 1.0, block_size: 8}

reference: {accept_threshold: 0.9, block_size: 8}   # what the others are compared with

resources:
  device: auto                 # auto, cpu, gpu or npu
