"""All the patches that nemo-ext applies to its dependencies.

Each module lists the versions that need its patches in `NEEDED_BY`. A test fails when another version is
installed or a patch is no longer needed.
"""
