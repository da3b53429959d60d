"""The ways to run an op: compiled for the CPU or a GPU, or through an array library's own operations."""
