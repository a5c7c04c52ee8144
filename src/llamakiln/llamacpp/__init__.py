"""What llama.cpp's options are, how each generation spells them, and what a command means."""
