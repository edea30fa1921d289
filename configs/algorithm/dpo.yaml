algorithm:
  name: dpo
train:
  lr: 5e-7
