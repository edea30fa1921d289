"""A partial bash interpreter, which works out from a script's text which commands the script would run.

No command is run, and no file or environment variable of this machine is read.
"""
