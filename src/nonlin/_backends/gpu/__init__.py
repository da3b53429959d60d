"""The GPU backend: kernels for NVIDIA and AMD, written in Triton and launched on raw addresses.

For an element-wise op, `tiling` cuts a loop nest into tiles, `source` writes the kernel, and `plan` holds the launches
of one call. For an op with a frame, `schedule` and `blocks`, `fused` and `staged` do the same. Only four modules import
Triton: `compiler` builds a kernel, `interpreter` runs one on the CPU, and `listing` and `audit` show and check machine
code without a GPU.
"""
