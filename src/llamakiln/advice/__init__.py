"""From a failure of our own build or server to the fixes that llamakiln can make."""
