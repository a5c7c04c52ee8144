"""The small process that stays beside each server, and the records it keeps.

It runs for weeks, so nothing here may import pydantic, httpx or the findings built on them.
"""
