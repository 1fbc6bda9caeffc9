"""From a conversation to a prompt: messages, the chat template, and files of prompts."""
