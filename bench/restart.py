"""`python -m bench.restart`."""

from bench.studies.restart import main

if __name__ == "__main__":
    main()
