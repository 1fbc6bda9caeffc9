"""Stage 0's account of every cache: lanes, pages and slots, the prefix cache, and the pages on disk."""
