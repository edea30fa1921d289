"""A pretended H100, on which vLLM's GPU build configures itself, builds a rank and schedules, but computes nothing.

`machine` makes a process believe in the GPUs, `recipes` gives a shipped recipe a model without any download, `worker`
stands in for vLLM's worker, and `steps` sends a real `VllmEngine` a `workload`. The tests are in `test_h100.py`.
"""
