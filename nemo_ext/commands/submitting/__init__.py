"""`nemo-ext submit`: checks a recipe on the login node, and queues it as a Slurm job."""
