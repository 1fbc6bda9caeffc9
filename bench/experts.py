"""`python -m bench.experts`."""

from bench.studies.experts import main

if __name__ == "__main__":
    main()
