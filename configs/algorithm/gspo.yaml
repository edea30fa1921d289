algorithm:
  name: gspo
  group_size: 8
  mini_batches: 4  # with one, the ratio is always 1
