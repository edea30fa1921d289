algorithm:
  dual_clip: 3.0
