# Throughput and latency by tensor and data parallelism, on up to eight GPUs of one node.
base: ../configs/sdar_chat_gsm8k.yml
eval:
  dataset_limit: 512
timing: true
grid:
  tensor_parallel_size: [1, 2, 4]
  data_parallel_size: [1, 2, 4]
exclude:
  - {tensor_parallel_size: 4, data_parallel_size: 4}
