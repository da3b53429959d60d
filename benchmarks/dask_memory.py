"""Pass a Dask array larger than this machine's memory through an activation and its gradient, and print the peak.

python benchmarks/dask_memory.py [--gib 64]
"""

import argparse
import os
import resource
import sys
import time

import dask.array as da
import numpy as np

import nonlin

GIB, COLUMNS, ROWS_IN_A_CHUNK = 1 << 30, 1024, 4096


def main() -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=1.25 * memory, help="by default a quarter more than the memory")
    rows = int(parser.parse_args().gib * GIB) // (4 * COLUMNS)

    row, beta = np.linspace(-4, 4, COLUMNS, dtype=np.float32), np.linspace(0.5, 2, COLUMNS, dtype=np.float32)
    x = da.ones((rows, 1), chunks=ROWS_IN_A_CHUNK, dtype=np.float32) * row
    start = time.perf_counter()
    dbeta = nonlin.swish.grad(nonlin.swish(x, beta), x, beta, wrt="beta").compute()
    seconds = time.perf_counter() - start
    np.testing.assert_allclose(dbeta, rows * nonlin.swish.grad(nonlin.swish(row, beta), row, beta, wrt="beta"), 1e-6)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    print(f"{x.nbytes / GIB:.1f} GiB in {x.npartitions} chunks, on a machine with {memory:.1f} GiB")
    print(f"{seconds:.1f} s, with at most {peak:.0f} MiB resident")


if __name__ == "__main__":
    main()
