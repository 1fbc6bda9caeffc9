"""The OpenAI endpoint."""
