algorithm:
  name: dapo
  group_size: 16
  mini_batches: 4
