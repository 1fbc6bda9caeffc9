"""`python -m bench.recurrent`."""

from bench.studies.recurrent import main

if __name__ == "__main__":
    main()
