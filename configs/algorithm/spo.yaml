algorithm:
  name: spo
  spo_first_samples: 8
