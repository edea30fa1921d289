"""The trainer: the Megatron processes (ranks) that train the model, and the driver's handle on those processes."""
