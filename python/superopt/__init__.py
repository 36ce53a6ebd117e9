"""A tensor-program superoptimizer: from the mathematics to tuned CUDA kernels.

`torch.compile(model, backend="superopt")` needs no import. PyTorch is loaded only by what handles its tensors.
"""

from ._api import Program, export, load, optimize
from ._error import Error
from ._library import native as _native

__all__ = ["Error", "Program", "export", "load", "optimize"]
__version__: str = _native.VERSION
