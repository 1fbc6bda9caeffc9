"""IBM's Granite, where every layer attends."""
