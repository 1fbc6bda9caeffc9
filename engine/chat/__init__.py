"""From a conversation to a prompt, and from a reply to its reasoning, text and tool calls."""
