model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
  freeze: [vision]
parallel:
  tensor: 2
  expert: 8
