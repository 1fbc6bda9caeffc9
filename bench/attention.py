"""`python -m bench.attention`."""

from bench.studies.attention import main

if __name__ == "__main__":
    main()
