"""One stage: its weights, its cache, and the compiled step that takes a window through them."""
