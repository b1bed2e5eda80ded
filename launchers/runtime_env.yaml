# The runtime env of a Ray job, on nodes that have unbroken installed.
#   ray job submit --working-dir . --runtime-env runtime_env.yaml -- unbroken ray job.yaml
# Keep credentials out of this file: Ray shows a job's runtime env in its dashboard. Give the nodes a role instead.
excludes: [.venv, .git, runs]
env_vars:
  # How long `ray job stop` waits for the save. Ray's default is 3.
  RAY_JOB_STOP_WAIT_TIME_S: "300"
  # Carry on with fewer workers when some that were counted on are gone. Ray's default is 60.
  RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S: "15"
