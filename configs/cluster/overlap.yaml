# On GPUs, also set rollout.gpus.
rollout:
  placement: separate
  overlap: true
