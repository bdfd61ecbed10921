# DeepSeek-V3's pre-training, on the cluster and batch of its report (arXiv:2412.19437).
model: deepseek-v3
cluster: {nodes: 256, gpus_per_node: 8, gpu: h800}
train:
  gpus: 2048
  sequence_length: 4096
  global_batch: 15360
  precision: fp8
