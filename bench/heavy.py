"""`python -m bench.heavy`."""

from bench.studies.heavy import main

if __name__ == "__main__":
    main()
