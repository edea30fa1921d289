"""The shared Megatron decoder and weight handling, and one folder for each model family."""
