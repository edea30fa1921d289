algorithm:
  name: dr_grpo
  group_size: 8
