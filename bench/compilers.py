"""`python -m bench.compilers`."""

from bench.studies.compilers import main

if __name__ == "__main__":
    main()
