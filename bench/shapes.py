"""`python -m bench.shapes`."""

from bench.studies.shapes import main

if __name__ == "__main__":
    main()
