"""Trying a build or a profile for real."""
