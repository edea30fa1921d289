description: SPO of Qwen3-VL-30B-A3B on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, algorithm/spo]
run:
  steps: 200
rollout:
  tensor: 4
train:
  optimizer_offload: 0.5  # leaves room for the reference model
