"""The HTTP endpoint: three protocols, each a translation onto the same service."""
