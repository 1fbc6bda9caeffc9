"""`python -m engine.join`."""

from engine.cli.join import main

if __name__ == "__main__":
    main()
