"""Model code: the Megatron decoder that all families share, reading and writing weights, and a package per family."""
