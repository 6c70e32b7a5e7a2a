"""Loads a native library over `cuda_runtime.c`, in place of libcudart. It needs only the standard library and `cc`."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from hybridcheck.core.errors import UsageError

Callback = ctypes.CFUNCTYPE(None)


class CudaRuntime:
    def __init__(self, library: Path) -> None:
        """Whoever loads `library` later gets this copy of it."""
        wanted = re.search(rb"libcudart\.so\.\d+", library.read_bytes())
        name = wanted[0].decode() if wanted else "libcudart.so"
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-o", f"{folder}/{name}", str(Path(__file__).with_suffix(".c"))]
            command += [f"-Wl,-soname,{name},--default-symver,-Bsymbolic,--no-as-needed", str(library)]
            command += ["-Xlinker", f"-rpath={library.parent}"]
            try:
                subprocess.run(command, check=True, capture_output=True, text=True)
                # The library comes in as our dependency, and so binds to us even where torch has loaded the real one.
                self._own = ctypes.CDLL(f"{folder}/{name}", os.RTLD_DEEPBIND)
            except (OSError, subprocess.CalledProcessError) as error:
                cause = getattr(error, "stderr", error)
                raise UsageError(f"{library.name} cannot be run over the stand-in for CUDA: {cause}") from None

    @property
    def num_copies(self) -> int:
        return ctypes.c_long.in_dll(self._own, "num_copies").value

    def watch_copies(self, before_copy: Callable[[], None]) -> None:
        self._callback = Callback(before_copy)  # which must outlive its use
        ctypes.c_void_p.in_dll(self._own, "before_copy").value = ctypes.cast(self._callback, ctypes.c_void_p).value
