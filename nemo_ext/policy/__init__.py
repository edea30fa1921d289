"""Training: the Megatron worker on each rank, and the driver's handle on all of them."""
