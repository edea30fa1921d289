algorithm:
  entropy_coef: 1e-3
