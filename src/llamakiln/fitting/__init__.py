"""From a profile, a machine and a build to the memory that it takes, and back."""
