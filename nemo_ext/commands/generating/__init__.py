"""`nemo-ext generate`, which samples and scores answers to a file of prompts, and writes them as rows to train on."""
