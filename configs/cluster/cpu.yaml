cluster:
  nodes: 1
  gpus_per_node: 0
