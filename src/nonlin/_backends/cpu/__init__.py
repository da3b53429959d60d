"""The CPU backend: explicit LLVM vectors, compiled in memory and run on raw addresses.

Three layers of native code serve a call. The runtime splits it into tasks for the threads. The walker turns strides,
broadcasting and sums into contiguous runs. The kernel computes one contiguous run. Python reaches the runtime
through `entry`, and for an op with a frame `blocks` runs several kernels on one block of the data after another.
"""
