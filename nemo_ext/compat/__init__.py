"""Every patch of a dependency. Each names the versions that need it; tests/test_compat.py fails once they do not."""
