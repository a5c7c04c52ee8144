"""Compiling only the kernels that some models can reach, as a patch to our copy of the source."""
