"""What each `nemo-ext` command does, a file or a folder each. `cli` parses the arguments and prints the results."""
