"""`nemo-ext selftest`: each part of the stack against its reference, on this machine."""
