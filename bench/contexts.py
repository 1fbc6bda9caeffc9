"""`python -m bench.contexts`."""

from bench.studies.contexts import main

if __name__ == "__main__":
    main()
