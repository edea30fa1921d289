"""Ray and Slurm: processes, where they run, and typed handles on them."""
