# Ascend machines of your own, for `ray up`. Each needs CANN, torch_npu and raybench. See docs/clusters.md.
# The commands below must find raybench's own environment first, not that of vllm-ascend, which pins an older Ray.
cluster_name: raybench-ascend
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: bench

min_workers: 2
max_workers: 2

setup_commands:
  - pip install "ray[default]==2.61.0"
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - >-
    source /usr/local/Ascend/ascend-toolkit/set_env.sh &&
    ray start --head --port=6379 --resources='{"NPU": 8}'
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    source /usr/local/Ascend/ascend-toolkit/set_env.sh &&
    ray start --address=$RAY_HEAD_IP:6379 --resources='{"NPU": 8}' --disable-usage-stats
