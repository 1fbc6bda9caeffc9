"""Guessing ahead: the configuration, the proposers, and the controller that prices their drafts."""
