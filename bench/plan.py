"""`python -m bench.plan`."""

from bench.studies.plan import main

if __name__ == "__main__":
    main()
