# Also set teacher.path.
algorithm:
  name: distill
