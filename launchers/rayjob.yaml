# A KubeRay job on spot GPU nodes: `kubectl apply -f launchers/rayjob.yaml`.
# Build the image from rayproject/ray:2.61.0-py311-gpu, with this checkout installed and as its working directory.
# The tests check its pods against Kubernetes' schema, and its cluster with Ray's reader. No test loads the CRD: the
# other fields were read against KubeRay's rayjob_types.go and raycluster_types.go.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unbroken-pretrain
spec:
  entrypoint: >-
    python launchers/ray_train.py configs/pretrain.yaml --workers 8:32 --gpu
    run_dir=s3://my-bucket/pretrain data.cache=s3://my-bucket/cache
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"
  shutdownAfterJobFinishes: true
  # If the job fails, as it does when the head is lost, KubeRay tries again on a new cluster and the run resumes.
  # The limit is for the job's whole life. KubeRay ignores the exit code, so a wrong config is tried again too.
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray's autoscaler adds the pods between minReplicas and maxReplicas, which the run asks it for.
    enableInTreeAutoscaling: true
    headGroupSpec:
      # The head runs only the driver. Keep it off spot nodes.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          # An account of yours that may read and write the bucket.
          serviceAccountName: unbroken
          containers:
            - name: head
              image: registry.example.com/unbroken:latest
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: spot-gpus
        # KubeRay submits the job only once this many pods run, so it is just enough for the least of --workers.
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: unbroken
            # On SIGTERM Ray drains the node, and the ranks save. This must cover a step and a save, and the drain must
            # end just inside it. No cloud waits longer than its own notice: 120 s on AWS, 30 s on GCP and Azure.
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: registry.example.com/unbroken:latest
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  limits: {cpu: "96", memory: 1024Gi, nvidia.com/gpu: "8"}
