"""The fastest settings for a profile that can be found in a given time."""
