"""Episodes, the buffer that gathers them into batches, and the other sources of groups."""
