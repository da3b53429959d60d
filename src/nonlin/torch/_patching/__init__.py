"""`patch`: run each module's own code, and fuse its calls as they come.

walk          `patch` and `unpatch`, with a `survey` of each module for the `report`, and the user's `registry`
binding       the methods that a patched module gets, by its `state`, and how they pickle
bytecode      a function as steps, if all its instructions are on a list
interpreting  runs those steps
deferring     puts off the calls of the operation table, for as long as all that runs is `understood`
copies        of their inputs, while another module runs
probing       what one such call gives and saves
launching     runs the calls that were put off, once a result is needed
fusing        the waiting calls as one of the backend's stretches
watching      the same saved tensors, whether or not a hook or a mode sees the original calls
"""

from nonlin.torch._patching.registry import register
from nonlin.torch._patching.report import Report
from nonlin.torch._patching.walk import patch, unpatch

__all__ = ["Report", "patch", "register", "unpatch"]
