model:
  path: Qwen/Qwen3.5-35B-A3B
  freeze: [vision]
parallel:
  tensor: 1
  expert: 8
