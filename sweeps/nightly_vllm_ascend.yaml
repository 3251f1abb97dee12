# A night of vllm-ascend on two NPUs for each server. It has been planned, and never run.
# The baselines are placeholders: take yours from a night that you trust. vllm-ascend's own files also load as they are.
engine:
  backend: server
  model_path: Qwen/Qwen3-8B
  serve_cmd: [vllm, serve, "{model}", --host, 127.0.0.1, --port, $SERVER_PORT]
  serve_args:
    --tensor-parallel-size: 2
    --max-model-len: 8192
    --no-enable-prefix-caching: true
    --compilation-config: {cudagraph_mode: FULL_DECODE_ONLY}
  envs:
    HCCL_OP_EXPANSION_MODE: AIV
eval:
  dataset_name: gsm8k
  apply_chat_template: true
  job_name: Qwen3-8B-TP2
include:
  - {case_type: accuracy, max_out_len: 4096, batch_size: 64, baseline: 90, threshold: 3}
  - {case_type: performance, num_prompts: 256, max_out_len: 512, batch_size: 64, baseline: 1000, threshold: 0.97}
  - {case_type: performance, num_prompts: 256, max_out_len: 512, batch_size: 64, request_rate: 2}
resources: {device: npu}
