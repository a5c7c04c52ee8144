"""Finding the first bad commit, unattended."""
