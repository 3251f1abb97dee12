# A Ray cluster on AWS for raybench: a CPU head, and GPU workers that scale from zero. See docs/clusters.md.
#   ray up cluster.yaml
#   ray dashboard cluster.yaml      # an SSH tunnel to the Jobs API, on 127.0.0.1:8265
#   raybench submit SWEEP --out s3://BUCKET/STORE --set resources.device=gpu --set resources.devices_per_node=8
cluster_name: raybench
auth_mode: token
max_workers: 16
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  # Your own image, with Diffulex and raybench installed. The head needs Diffulex only for diffulex_bench's tasks.
  image: registry.example.com/your-team/diffulex-raybench:1
  container_name: raybench
  run_options: [--ipc=host, --ulimit=nofile=65536:65536]

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Without an ImageId, Ray boots Ubuntu 18.04. This prints the region's current image with Docker and a GPU driver:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-put-yours-here
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu8:
    min_workers: 0
    max_workers: 16
    resources: {CPU: 96, GPU: 8}
    # With no such node running, only this tells the autoscaler that it meets `resources.accelerator_type: A100`.
    labels: {ray.io/accelerator-type: A100}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]

# Every list is given, because Ray's defaults install a nightly build and open the dashboard on all interfaces.
setup_commands:
  - pip install "ray[default]==2.61.0" boto3
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
