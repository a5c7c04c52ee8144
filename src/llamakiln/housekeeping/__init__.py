"""Keeping the store in order as builds pile up and the machine changes."""
