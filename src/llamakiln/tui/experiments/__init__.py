"""Upgrade, bisect, compare and tune, started from the Builds and Launch tabs."""
