"""The name under which job scripts start `nemo_ext.runtime.node`."""

from nemo_ext.runtime.node import main

if __name__ == "__main__":
    main()
