"""Faster ways to run the backbone: packed, compiled, as CUDA graphs, and in int8. Each is tested against it."""
