# A Kubernetes Job of two to four spot nodes, for Kubernetes 1.31 or later.
# Replace its image and bucket, and then:
#   kubectl create configmap unbroken --from-file=job.yaml
#   kubectl create secret generic unbroken --from-literal=UNBROKEN_SECRET=$(openssl rand -hex 32)
#   kubectl patch configmap/unbroken secret/unbroken --patch '{"immutable": true}'
#   kubectl apply --filename kubernetes.yaml
# The Secret may also hold HF_TOKEN and the bucket's keys. Add your cluster's tolerations for its spot nodes.
# A pod that differs from the others exits 2 and fails the Job, so the image's tag must not move either.
# Set resilience.cloud in job.yaml, unless your cluster drains a machine on the cloud's notice.
apiVersion: batch/v1
kind: Job
metadata:
  name: unbroken
spec:
  # Without `completions`, pods are replaced until one of them succeeds.
  parallelism: 4
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # The first rule that matches decides. A preempted or evicted pod is replaced, whatever its exit code.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # It has saved and left.
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
      # The config or the data is wrong, which no retry mends.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      # Time for a step and a save. A cloud that takes the machine may give less.
      terminationGracePeriodSeconds: 300
      containers:
        - name: node
          image: registry.example.com/unbroken:0.2.0
          args: [node, job.yaml, run_dir=s3://bucket/runs/first, --nodes=2-4]
          workingDir: /job
          envFrom: [{secretRef: {name: unbroken}}]
          resources:
            # Snapshots count as the pod's memory, so ask for most of the machine's.
            requests: {cpu: "64", memory: 800Gi}
            limits: {memory: 800Gi, nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: config, mountPath: /job/job.yaml, subPath: job.yaml}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: unbroken}}
        # NCCL needs more than a container's 64 MiB.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
