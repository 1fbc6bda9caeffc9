"""`python -m bench.tool_calls`."""

from bench.studies.tool_calls import main

if __name__ == "__main__":
    main()
