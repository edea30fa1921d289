algorithm:
  name: cispo
  group_size: 16
  mini_batches: 16  # clipping only matters off-policy
