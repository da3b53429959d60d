"""`patch`: find out what each module computes, and run that in one kernel.

tracing      runs a forward on symbols, under the watch of purity, and notes the attributes that it read
algebra      multiplies the traced arithmetic out, so that two spellings of a function compare equal
forms        the functions to look for, and the kernel for each
recognition  puts these together: a program, or the reason why there is none
program      replays the trace with the kernel in it
classes      the subclasses whose forward runs a program, and how they pickle
"""

from nonlin.torch._patching.registry import register
from nonlin.torch._patching.report import Report
from nonlin.torch._patching.walk import patch, unpatch

__all__ = ["Report", "patch", "register", "unpatch"]
