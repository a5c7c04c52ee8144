"""Builds and downloads that go on after the app has ended, and are found again."""
