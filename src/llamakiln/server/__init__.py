"""Starting a llama-server under a supervisor, and talking to it."""
