"""A lock that a forked child can take, whichever thread of its parent held it."""

import os
import threading


class ForkSafeLock:
    """A re-entrant lock for module-level state. A fork waits for it, so the child never sees that state half-changed.

    Locks are taken before a fork in the reverse order of their creation. Code that holds one may therefore take only
    those of the modules that it imports.
    """

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.__enter__, after_in_parent=self.__exit__, after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
