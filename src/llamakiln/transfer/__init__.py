"""Importing and exporting profiles."""
