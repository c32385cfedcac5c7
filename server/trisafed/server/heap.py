"""glibc's allocator, which decides much of the server's memory. Elsewhere these do nothing."""

import ctypes
import platform

from trisafed.common.protocol import MAX_MESSAGE_BYTES

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


def share_one_heap() -> None:
    """Pieces are made on one thread and freed on another.

    glibc would keep a heap of them for each thread, and give each piece fresh pages.
    """
    if _GLIBC:
        _GLIBC.mallopt(_ARENA_MAX, 1)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2 * MAX_MESSAGE_BYTES)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 16 * MAX_MESSAGE_BYTES)


def release_freed_pages() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
