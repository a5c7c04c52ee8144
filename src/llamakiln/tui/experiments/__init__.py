"""Upgrade, bisect, compare and tune, started from the Builds and Launch tabs."""

KEYS = {
    "upgrade": "U on Builds",
    "bisect": "B on Builds",
    "compare": "C on Builds",
    "tune": "T on Launch",
}
