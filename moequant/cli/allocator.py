"""The allocator's settings for a process that makes and drops large arrays all the time."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them


def keep_freed_pages() -> None:
    """By default each array's pages go back to the system and are faulted in anew, which is up to a third of a run.

    Call it before torch is imported. The Python API leaves the allocator of its caller's process alone.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_TRIM_THRESHOLD, 256 << 20)
        set_option(_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
