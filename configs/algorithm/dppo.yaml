algorithm:
  name: dppo
  group_size: 8
  mini_batches: 4  # the trust region only matters off-policy
