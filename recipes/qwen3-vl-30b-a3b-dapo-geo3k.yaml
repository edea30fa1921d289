description: DAPO of Qwen3-VL-30B-A3B on geometry3k, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, algorithm/dapo]
algorithm:
  prompts_per_step: 128
rewards:
  - {function: math, weight: 0.9}
  - {function: format, weight: 0.1, options: {think: thinking}}
  - {function: overlong, weight: 1.0}
