"""Where processes run: Ray, and the placement of trainer ranks and engines."""
