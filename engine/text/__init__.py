"""Between text and tokens: the tokenizer, and stop strings."""
