"""The trainer: its Megatron ranks, and the driver's handle on them."""
