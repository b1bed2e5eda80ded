# A SkyPilot managed job on spot machines.
# Replace its image and bucket, and run it beside your job.yaml:
#   UNBROKEN_SECRET=$(openssl rand -hex 32) sky jobs launch --secret UNBROKEN_SECRET skypilot.yaml
# When one machine is preempted SkyPilot replaces them all, so the run goes on from its last checkpoint.
name: unbroken
num_nodes: 2
workdir: .

resources:
  # resilience.cloud, below, must name the same cloud.
  infra: aws
  accelerators: H100:8
  use_spot: true
  disk_size: 1024
  image_id: docker:registry.example.com/unbroken:0.2.0
  job_recovery:
    # The run has saved and left.
    recover_on_exit_codes: [75]

secrets:
  UNBROKEN_SECRET: null

run: |
  exec /opt/venv/bin/unbroken node job.yaml run_dir=s3://bucket/runs/first resilience.cloud=aws --nodes "$SKYPILOT_NUM_NODES"
