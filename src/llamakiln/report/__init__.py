"""The bug report that a llama.cpp maintainer would ask for. Nothing is sent anywhere."""
