# A JobSet for the job in train.yaml, with mistakes for `rankplan check` to find.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama
spec:
  replicatedJobs:
    - name: node
      template:
        spec:
          parallelism: 16
          completions: 16
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: registry.example.com/megatron:1
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  env:
                    - {name: CUDA_DEVICE_MAX_CONNECTIONS, value: "1"}
                    - {name: NCCL_IB_HCA, value: mlx5_0}
                  command: [sh, -c]
                  args:
                    - >-
                      torchrun --nnodes 16 --nproc-per-node 8
                      --rdzv-backend c10d --rdzv-endpoint llama-node-0-0.llama:29500
                      pretrain_gpt.py --tensor-model-parallel-size 8
                      --pipeline-model-parallel-size 4 --sequence-parallel
                      --use-distributed-optimizer --micro-batch-size 1
                      --global-batch-size 256 --seq-length 8192
