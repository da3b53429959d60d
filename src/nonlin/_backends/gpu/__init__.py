"""Kernels for NVIDIA and AMD GPUs, through Triton.

`tiling` cuts a loop nest into tiles, `source` and `operations` write the kernel for it, `compiler` builds that or
`interpreter` runs it on the CPU, and `plan` holds the launches of one call. Only `compiler` and `interpreter` import
Triton.
"""
