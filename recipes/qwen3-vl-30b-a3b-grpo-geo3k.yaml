description: GRPO of Qwen3-VL-30B-A3B on geometry3k, on one node of 8 H100s
defaults: [cluster/h100, model/qwen3-vl-30b-a3b, algorithm/grpo, task/geo3k]
run:
  steps: 60
algorithm:
  prompts_per_step: 512
  group_size: 5
  mini_batches: 4
  clip_high: 0.28
  importance_sampling: token
rollout:
  replay_routes: true
  max_sequences: 768
train:
  lr: 1e-6
  optimizer_offload: 0.4  # on one node, all of AdamW's state would take 46 GB of each GPU
