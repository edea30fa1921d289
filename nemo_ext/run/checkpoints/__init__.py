"""What a run stores so that it can go on: the folder, its checkpoints, and their export."""
