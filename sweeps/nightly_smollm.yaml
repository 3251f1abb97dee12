# A whole night in small, on the CPU: one accuracy and one performance case against a real server.
#   pip install fastapi uvicorn openai accelerate
#   raybench run sweeps/nightly_smollm.yaml --fresh
#   raybench export results/nightly_smollm --format nightly --out benchmark_results
engine:
  backend: server
  model_path: HuggingFaceTB/SmolLM2-135M-Instruct
  serve_cmd: [transformers, serve, "{model}", --device, cpu, --dtype, float32, --host, 127.0.0.1, --port, "{port}"]
  envs: {HF_HUB_DISABLE_UPDATE_CHECK: 1, HF_HUB_DISABLE_TELEMETRY: 1}
eval:
  dataset_name: tool_selection
  task_args: {tool_capacity: 4}
  apply_chat_template: true
  max_out_len: 8
  batch_size: 1             # this server answers one request at a time
include:
  - {case_type: accuracy, num_prompts: 4, baseline: 0, threshold: 25}       # so small a model gets none right
  - {case_type: performance, num_prompts: 3, baseline: 1, threshold: 0.1}    # low enough for a busy laptop
resources: {device: cpu, engines: 1}
