"""The tables and sentences that the app, the commands and the report all draw."""
