"""What a compiled kernel's machine code shows without running it. Every function takes Triton's compiled kernel."""

import heapq
import re
import subprocess
import tempfile
from functools import lru_cache

from triton import knobs
from triton.compiler import CompiledKernel

_INEXACT = {
    "ptx": r"\.approx\b|\bdiv\.full\b|\.ftz\b",
    # v_rcp and v_sqrt only seed the exact sequences for a quotient and a root.
    "amdgcn": r"\bv_(exp|log|sin|cos)_f|\bv_rsq_f32|\bv_ma[cd]_f32|denorm_mode_(32|16_64) [012]",
}
_WIDE = {"ptx": r"\b{}\.global\S*\.(v4\.b32|v2\.b64)", "amdgcn": r"\b(global|buffer)_{}_dwordx4"}
_ACCESSES = {"ptx": ("ld", "st"), "amdgcn": ("load", "store")}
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


def faults(kernel: CompiledKernel) -> list[str]:
    """What is wrong with a kernel for aligned operands."""
    language = "ptx" if "ptx" in kernel.asm else "amdgcn"
    code = kernel.asm[language]
    found = [f"no 16-byte {each}" for each in _ACCESSES[language] if not re.search(_WIDE[language].format(each), code)]
    found += sorted({f"inexact: {match[0]}" for match in re.finditer(_INEXACT[language], code)})
    if re.search(r"\batomicrmw\b|\b(atom|red)\.", kernel.asm["llir"]):
        found.append("atomics")
    if re.search(r"\bf(add|sub|mul|div) (fast|contract|reassoc|afn|arcp)\b|llvm\.fmuladd", kernel.asm["llir"]):
        found.append("fast-math flags")
    if spilled := resources(kernel)[1]:
        found.append(f"{spilled} bytes of local memory")
    return found


def instructions(kernel: CompiledKernel) -> int:
    """How many an NVIDIA thread issues on ordinary data: the shortest path through the SASS to its last store.

    Calls are avoided, since they lead to the slow paths of division and square root.
    """
    code = _INSTRUCTION.findall(_cuobjdump(kernel.asm["cubin"], "-sass"))
    positions = {int(address, 16): k for k, (address, *_) in enumerate(code)}
    goal = max(k for k, (_, _, opcode, _) in enumerate(code) if opcode.startswith("STG"))
    queue, seen = [(0, 1, 0)], set()
    while True:
        calls, length, k = heapq.heappop(queue)
        if k == goal:
            return length + 1  # and the exit
        if k in seen:
            continue
        seen.add(k)
        _, predicate, opcode, operands = code[k]
        following = [positions[int(operands.split()[-1], 16)]] if opcode.startswith("BRA") else []
        if predicate or "," in operands or not opcode.startswith(("BRA", "EXIT", "RET")):
            following.append(k + 1)
        for each in following:
            heapq.heappush(queue, (calls + opcode.startswith("CALL"), length + 1, each))
