"""Stack probes. The runtime and the walkers have frames of several pages, which must not step over a guard page."""

from nonlin._backends.cpu.target import Target

# Windows grows a stack only when its pages are touched in order, so there LLVM calls a helper from the C runtime before
# it makes a large frame. Each object carries its own. It gets the frame's size in rax, and may change r10 and r11.
_WINDOWS_PROBE = """\
__chkstk:
___chkstk_ms:
    movq %rsp, %r10
    movq %rax, %r11
1:  cmpq $4096, %r11
    jb 2f
    subq $4096, %r10
    subq $4096, %r11
    testq %r10, (%r10)
    jmp 1b
2:  subq %r11, %r10
    testq %r10, (%r10)
    retq"""


def with_stack_probes(text: str, target: Target) -> str:
    """`text` is a module from the writer, whose functions all have attribute group 0. LLVM merges its definitions."""
    if target.is_windows:
        return "".join(f'module asm "{line}"\n' for line in _WINDOWS_PROBE.splitlines()) + text
    return text + 'attributes #0 = { "probe-stack"="inline-asm" }\n'
