"""The decorator that compiles this package's inner loops."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from xxhash import xxh3_64_intdigest

from torch_dedup.forking import inner_locks
from torch_dedup.required import require_names, require_version

F = TypeVar("F", bound=Callable[..., Any])

require_version(numba, "0.61", "1")

# A worker that was forked while another thread compiled would wait for the compiler for ever.
inner_locks.add(global_compiler_lock)


@functools.cache
def _stamp(folder: Path) -> int:
    """A hash of all that a kernel in `folder` may call: its neighbours, and the two packages of shared kernels."""
    here = Path(__file__)
    folders = {folder, here.parent / "hashing", here.parent / "tables"}
    files = sorted(path for each in folders for path in each.glob("*.py"))
    return xxh3_64_intdigest(b"".join(path.read_bytes() for path in [here, *files]))


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        require_names(numba, self, ["_cache_file._source_stamp", "_load_overload"])
        # Numba watches only the kernel's own file, but its callees, constants and options lie in others.
        folder = Path(function.__code__.co_filename).parent
        self._cache_file._source_stamp = self._cache_file._source_stamp, _stamp(folder)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import all that it can compile, and start its allocator. A loaded kernel needs neither.
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk only costs the next process a compile.
            super().save_overload(signature, compiled)


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(*, cache: bool = True, nogil: bool = True, **options: Any) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, *, cache: bool = True, nogil: bool = True, **options: Any) -> Any:
    """`numba.njit`, releasing the GIL and cached on disk wherever a cache folder can be written.

    A kernel cannot allocate: its caller passes the arrays that it fills.
    """

    def compile_lazily(function: F) -> F:
        dispatcher = numba.njit(nogil=nogil, _nrt=False, no_cfunc_wrapper=True, **options)(function)
        if cache and dispatcher is not function:  # They are the same under NUMBA_DISABLE_JIT.
            with suppress(RuntimeError):  # No folder is writable: compile in each process.
                dispatcher._cache = _OptionalCache(function)
        return cast(F, dispatcher)

    return compile_lazily if function is None else compile_lazily(function)
