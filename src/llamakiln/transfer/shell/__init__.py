"""Working out what a shell script would start, without running any of it."""
