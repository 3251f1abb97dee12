# A sweep of mixed engine sizes on eight GPUs that do not exist. Its rows say that they are simulated.
engine:
  backend: simulated
  backend_args: {load_s: 2, tokens_per_s: 400, failure_rate: 0.002}
eval:
  dataset_name: infill
grid:
  tensor_parallel_size: [1, 2, 4]
  accept_threshold: [0.5, 0.7, 0.9]
resources: {device: gpu, devices_per_node: 8}
