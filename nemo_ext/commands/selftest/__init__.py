"""`nemo-ext selftest`: checks the kernels, the trainer and vLLM on this machine against reference implementations."""
