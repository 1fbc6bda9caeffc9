"""`python -m engine.cache`."""

from engine.cli.cache import main

if __name__ == "__main__":
    main()
