description: GRPO of Qwen3-VL-30B-A3B with vision tools on ChartQA, on one node of 8 H100s
# After qwen3-vl-30b-a3b-sft-tools, set model.path to that run's hf/.
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, task/chart_tools]
algorithm:
  prompts_per_step: 128
  group_size: 8
parallel:
  context: 2
rollout:
  tensor: 4
  max_sequences: 512
  gpu_memory: 0.8
train:
  recompute: [attention, mlp, vision]  # vision costs nothing while the tower is frozen
  optimizer_offload: 1.0
  micro_batch_tokens: 32768  # so that more of a group's long episodes share their prompt
