# Spot GPU workers under an on-demand head, for `ray up launchers/aws_spot.yaml` from the root of the checkout.
# Submit with --gpu, since the cluster has none until the job asks, and with resilience.cloud=aws.
cluster_name: unbroken
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  # One zone, so that the workers are near each other.
  availability_zone: us-east-1a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: [--ulimit memlock=-1]

head_node_type: head
available_node_types:
  head:
    # It runs only the driver, so losing a worker never takes the job with it.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # A current Deep Learning Base AMI of your region. Ray's default has a GPU driver that is too old for torch.
      ImageId: &image ami-replace-me
      # A profile of yours that may read and write the run's bucket. The head's must also start instances.
      IamInstanceProfile: {Name: unbroken-head}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  spot_gpus:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: unbroken-worker}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1000}

file_mounts:
  ~/unbroken: .
rsync_filter: [.gitignore]
setup_commands:
  - cd ~/unbroken && pip install --constraint constraints.txt '.[deepspeed,ray,s3]'
