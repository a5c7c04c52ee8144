"""The places where llama.cpp reports an error, and what `explain` makes of each."""
