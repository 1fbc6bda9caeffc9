"""`python -m bench.saving`."""

from bench.studies.saving import main

if __name__ == "__main__":
    main()
