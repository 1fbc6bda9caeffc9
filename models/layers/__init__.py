"""The modules that the families share."""
