"""A saved way to launch a model: the value, its file and its secrets."""
