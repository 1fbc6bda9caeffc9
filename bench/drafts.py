"""`python -m bench.drafts`."""

from bench.studies.drafts import main

if __name__ == "__main__":
    main()
