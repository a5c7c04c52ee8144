"""The forecast of speed, held against public measurements."""
