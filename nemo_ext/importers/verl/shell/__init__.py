"""Works out the commands of a shell script from its text. Nothing is run, and no file or environment is read."""
