from nemo_ext.cli import main

main()
