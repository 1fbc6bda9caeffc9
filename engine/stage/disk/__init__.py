"""KV on disk: the file of a page, the folder that bounds those files, and a stage's saves and loads."""
