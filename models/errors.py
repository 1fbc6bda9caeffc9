class ModelError(Exception):
    """A model cannot be found, read or run. The message is one line that names the cause."""


class DownloadError(ModelError):
    """Hugging Face did not deliver some bytes, which says nothing about those that are already here."""
