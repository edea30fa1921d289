algorithm:
  name: grpo
  group_size: 8
