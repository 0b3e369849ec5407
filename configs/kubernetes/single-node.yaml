# One pod with four GPUs, for Kubernetes 1.31 or later. Supply the image and the claim `training`.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 6
  podReplacementPolicy: Failed # the new pod waits until the old one has saved and gone
  podFailurePolicy:
    rules:
      # Evicted, preempted or stopped by SIGTERM. A new pod continues, and this is not counted.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes: { containerName: train, operator: In, values: [143] }
      # A lost node (75), a hang (124) and a kill (137) count towards backoffLimit.
      # Anything else, such as an error in the script, needs you.
      - action: FailJob
        onExitCodes: { containerName: train, operator: NotIn, values: [75, 124, 137] }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # a step and a save must fit; the default is 30
      shareProcessNamespace: true # as process 1, safelaunch would miss a SIGTERM while it starts
      containers:
        - name: train
          image: your-registry/your-image:tag
          workingDir: /mnt/run # the journal goes to .safelaunch here
          # No shell around it, so that SIGTERM reaches safelaunch.
          command: [safelaunch]
          args:
            - --grace-period=570
            - --multi_gpu
            - --num_processes=4
            - /app/train.py
            - --output_dir=out
          resources:
            requests: { cpu: "16" }
            limits: { memory: 128Gi, nvidia.com/gpu: "4" } # the memory limit is the budget
          volumeMounts:
            - { name: run, mountPath: /mnt/run }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: run
          persistentVolumeClaim: { claimName: training }
        - name: shm # for loader workers and NCCL. What it holds counts towards the memory limit.
          emptyDir: { medium: Memory, sizeLimit: 32Gi }
