description: GSPO of Qwen3-VL-235B-A22B on geometry3k, on eight nodes of 8 H100s
defaults: [qwen3-vl-30b-a3b-gspo-geo3k, model/qwen3-vl-235b-a22b]
