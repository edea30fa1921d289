algorithm:
  name: gspo_token
  group_size: 8
  mini_batches: 4
