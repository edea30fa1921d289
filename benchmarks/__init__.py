"""Scripts that measure nemo-ext's speed, memory and learning. docs/performance.md has the commands and results."""
