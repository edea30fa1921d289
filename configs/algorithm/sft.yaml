algorithm:
  name: sft
train:
  lr: 1e-5
  decay: cosine
