"""From a machine and the user's choices to a finished build."""
