"""`python -m engine.invite`."""

from engine.cli.invite import main

if __name__ == "__main__":
    main()
