"""Locks and hooks that keep a forked child working, whatever its parent's other threads were doing."""

import os
import threading
from collections.abc import Callable

Hook = Callable[[], object]


def on_fork(*, before: Hook | None = None, in_parent: Hook | None = None, in_child: Hook | None = None) -> None:
    """Does nothing on a system without fork. Hooks last as long as the process."""
    if hasattr(os, "register_at_fork"):
        hooks = {"before": before, "after_in_parent": in_parent, "after_in_child": in_child}
        os.register_at_fork(**{when: hook for when, hook in hooks.items() if hook is not None})


def ForkSafeLock() -> threading.RLock:
    """A re-entrant lock for module-level state. A fork waits for it, so the child never sees that state half-changed.

    Locks are taken before a fork in the reverse order of their creation. Code that holds one may therefore take only
    those of the modules that it imports. It is not a wrapper, since Ctrl-C could land inside one and leave it held.
    """
    lock = threading.RLock()
    on_fork(before=lock.acquire, in_parent=lock.release, in_child=lock.release)
    return lock
