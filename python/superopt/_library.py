"""Loads the native module, with Z3 and NVRTC from wherever pip put their wheels."""

import ctypes
import sys
from pathlib import Path

_Z3 = "z3/lib/libz3.so.5.4"
_NVRTC = "nvidia/cu13/lib/libnvrtc.so.13"


def _installed(name: str) -> Path | None:
    folders = [Path(__file__).parent.parent, *map(Path, sys.path)]
    return next((folder.absolute() / name for folder in folders if (folder / name).is_file()), None)


if _z3 := _installed(_Z3):
    ctypes.CDLL(str(_z3))
try:
    from . import _native as native
except ImportError as error:
    if "libz3" not in str(error):
        raise
    raise ImportError("superopt needs Z3: run `pip install 'z3-solver==5.4.*'`") from error

__all__ = ["native"]

# The timing process must find this very package, however this process did.
_paths = [str(Path(__file__).parent.parent), *map(str, sys.path)]
_start = f"import sys; sys.path[:] = {_paths!r}; from superopt.__main__ import main; main()"
_nvrtc = _installed(_NVRTC)
native.offer([sys.executable, "-c", _start], _nvrtc and _nvrtc.parent)
