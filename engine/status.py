"""`python -m engine.status`."""

from engine.cli.status import main

if __name__ == "__main__":
    main()
