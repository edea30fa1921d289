"""A tiny model and a picture task made on the spot, for the demo and the `tiny-*` recipes."""
