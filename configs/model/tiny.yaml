model:
  path: demo:random
  dtype: float32
