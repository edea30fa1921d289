"""All the patches that nemo-ext applies to its dependencies.

Each module lists the versions that need its patches in `NEEDED_BY`. tests/test_compat.py fails when another version is
installed or a patch is no longer needed.
"""
