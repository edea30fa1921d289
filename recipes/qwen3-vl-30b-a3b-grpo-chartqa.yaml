description: GRPO of Qwen3-VL-30B-A3B on ChartQA, on one node of 8 H100s
defaults: [qwen3-vl-30b-a3b-grpo-geo3k, task/chartqa]
