"""The GPU backend: kernels for NVIDIA and AMD, written in Triton and launched on raw addresses.

`tiling` cuts a loop nest into tiles, `source`, `operations` and `exact` write the kernel for it, and `plan` holds the
launches of one call. None of these imports Triton. `compiler` builds a kernel and `interpreter` runs one on the CPU.
`listing` and `audit` show and check machine code without a GPU.
"""
