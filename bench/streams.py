"""`python -m bench.streams`."""

from bench.studies.streams import main

if __name__ == "__main__":
    main()
