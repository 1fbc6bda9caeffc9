"""Teaching an MTP head from a frozen trunk's own replies."""
