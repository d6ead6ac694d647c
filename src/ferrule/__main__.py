"""`python -m ferrule`, which is how torchrun starts the command line."""

from ferrule.cli.app import main

if __name__ == "__main__":
    main()
