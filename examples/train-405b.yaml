# Llama 3.1 405B on 64 of the hall's nodes, while other jobs hold some of every leaf.
model: llama-3.1-405b
cluster:
  fabric: hall.conf
  node: node.txt
  gpu: h100-sxm
  oversubscription: [4, 2]
  available: gpu[02-06,08-19,22-35,37-45,47-58,62-70,73-79,83-89,93-95]
train:
  framework: megatron
  gpus: 512
  sequence_length: 8192
  global_batch: 512
launch:
  launcher: slurm
  command: pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --lr 8e-5
