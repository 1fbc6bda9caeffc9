"""Downloads from Hugging Face: only the bytes that a stage needs, checked against their published hashes."""
