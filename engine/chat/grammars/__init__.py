"""Holds a reply to a schema, a tool's call or a budget, with a mask for each row."""
