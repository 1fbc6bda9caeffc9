"""`python -m bench.conversation`."""

from bench.studies.conversation import main

if __name__ == "__main__":
    main()
