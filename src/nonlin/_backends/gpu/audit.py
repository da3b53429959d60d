"""What a compiled kernel's machine code shows without running it."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from graphlib import TopologicalSorter
from math import prod

from triton import knobs
from triton.compiler import CompiledKernel, make_backend

from nonlin._backends.gpu.tiling import THREADS, Tiling

_INSTRUCTIONS_A_BYTE = 10  # an H100 SXM issues 132·128 a cycle at 1.98 GHz, and moves 3.35 TB/s

_INEXACT = {
    "ptx": r"\.approx\b|\bdiv\.full\b|\.ftz\b",
    # v_rcp, v_sqrt and v_rsq_f64 only seed LLVM's exact sequences for a quotient and a root.
    "amdgcn": r"\bv_(exp|log|sin|cos)_f|\bv_rsq_f32|\bv_ma[cd]_f32|denorm_mode_(32|16_64) [012]",
}
_WIDE = {"ptx": r"\b{}\.global\S*\.(v4\.b32|v2\.b64)", "amdgcn": r"\b(global|buffer)_{}_dwordx4"}
_ACCESSES = {"ptx": ("ld", "st"), "amdgcn": ("load", "store")}
_LAYOUT = r"sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\],.*?order = \[(.*?)\]"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+)([^;]*);")


@lru_cache(maxsize=4)
def _cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(kernel: CompiledKernel) -> tuple[int, int]:
    """A thread's registers, and its bytes of local memory."""
    if "cubin" in kernel.asm:
        used = dict(re.findall(r"(\w+):(\d+)", _cuobjdump(kernel.asm["cubin"], "-res-usage")))
        return int(used["REG"]), int(used["STACK"]) + int(used["LOCAL"])
    used = dict(re.findall(r"\.(\w+): +(\d+)", kernel.asm["amdgcn"]))
    return int(used["vgpr_count"]), int(used["private_segment_fixed_size"])


def _fused(cubin: bytes) -> int:
    return len(re.findall(r"\b[FD]FMA", _cuobjdump(cubin, "-sass")))


def _contractions(kernel: CompiledKernel) -> int:
    """The fused multiply-adds that ptxas made of a product and a sum.

    The PTX does not say how many to expect, since ptxas unrolls loops and expands quotients. So it is assembled again
    with a sum in place of each product, which leaves nothing to contract. The rounding keeps those sums distinct.
    """
    without_products, products = re.subn(r"\bmul(\.rn)?(?=\.f(32|64))", "add.rz", kernel.asm["ptx"])
    if not products:
        return 0
    target = kernel.metadata.target
    backend = make_backend(target)
    options = backend.parse_options({"enable_fp_fusion": kernel.metadata.enable_fp_fusion})
    return max(_fused(kernel.asm["cubin"]) - _fused(backend.make_cubin(without_products, {}, options, target.arch)), 0)


def _is_scattered(kernel: CompiledKernel) -> bool:
    """Whether the threads that hold lanes are spread along any other axis before the one that is next to the lanes."""
    for *held, order in re.findall(_LAYOUT, kernel.asm["ttgir"]):
        lanes, threads, (first, *others) = ([*map(int, each.split(","))] for each in (*held, order))
        distances = [abs(axis - first) for axis in others if threads[axis] > 1]
        if lanes[first] > 1 and distances != sorted(distances):
            return True
    return False


def faults(kernel: CompiledKernel, wide: Sequence[str] = ("load", "store")) -> list[str]:
    """What is wrong with a kernel for aligned operands. `wide` are the accesses of which some must have 16 bytes."""
    language = "ptx" if "ptx" in kernel.asm else "amdgcn"
    code = kernel.asm[language]
    accesses = [_ACCESSES[language][each == "store"] for each in wide]
    found = [f"no 16-byte {each}" for each in accesses if not re.search(_WIDE[language].format(each), code)]
    if _is_scattered(kernel):
        found.append("scattered warps")
    found += sorted({f"inexact: {match[0]}" for match in re.finditer(_INEXACT[language], code)})
    if re.search(r"\batomicrmw\b|\b(atom|red)\.", kernel.asm["llir"]):
        found.append("atomics")
    if re.search(r"\bf(add|sub|mul|div) (fast|contract|reassoc|afn|arcp)\b|llvm\.fmuladd", kernel.asm["llir"]):
        found.append("fast-math flags")
    if language == "ptx" and (fused := _contractions(kernel)):
        found.append(f"{fused} contractions")
    if spilled := resources(kernel)[1]:
        found.append(f"{spilled} bytes of local memory")
    return found


def usual_path(kernel: CompiledKernel) -> list[str]:
    """The opcodes that an NVIDIA thread issues on ordinary data, for a kernel without a loop.

    Of the ways through its SASS that make every store, this is the shortest without a call. Calls lead to the slow
    paths of division and square root.
    """
    code = _INSTRUCTION.findall(_cuobjdump(kernel.asm["cubin"], "-sass"))
    positions = {int(address, 16): k for k, (address, *_) in enumerate(code)}

    def following(k: int) -> list[int]:
        _, predicate, opcode, operands = code[k]
        jumps = [positions[int(operands.split()[-1], 16)]] if opcode.startswith("BRA") else []
        always_leaves = opcode.startswith(("BRA", "EXIT")) and not predicate and "," not in operands
        return jumps if always_leaves else [*jumps, k + 1]

    graph, waiting = {}, [0]
    while waiting:
        if (k := waiting.pop()) not in graph:
            graph[k] = following(k)
            waiting += graph[k]
    best: dict[int, tuple[int, int, int, int]] = {}  # from each instruction on: −stores, calls, length, the next one
    for k in TopologicalSorter(graph).static_order():
        stores, calls, length, after = min(((*best[j][:3], j) for j in graph[k]), default=(0, 0, 0, -1))
        best[k] = stores - code[k][2].startswith("STG"), calls + code[k][2].startswith("CALL"), length + 1, after
    path = [0]
    while best[path[-1]][3] >= 0:
        path.append(best[path[-1]][3])
    return [code[k][2] for k in path]


def instructions_an_element(kernel: CompiledKernel, tiling: Tiling) -> float:
    return len(usual_path(kernel)) * THREADS / (tiling.parts * prod(tiling.shape))


def budget(tiling: Tiling) -> int:
    """The instructions an element up to which an H100 waits for memory, and not for its own arithmetic."""
    moving = [port for port in tiling.reads + tiling.writes if port.flat or port.steps]
    return _INSTRUCTIONS_A_BYTE * sum(port.dtype.size for port in moving)
