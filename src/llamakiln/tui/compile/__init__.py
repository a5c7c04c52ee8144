"""The Compile tab."""
