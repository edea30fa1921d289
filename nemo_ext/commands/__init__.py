"""The work of each `nemo-ext` command, in a module or package each. `cli` parses the arguments and prints results."""
