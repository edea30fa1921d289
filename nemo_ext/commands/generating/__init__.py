"""`nemo-ext generate`: sampled and scored answers, as rows to train on."""
