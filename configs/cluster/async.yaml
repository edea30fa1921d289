# On GPUs, also set rollout.gpus.
rollout:
  placement: separate
  max_staleness: 4
