"""Translates PyTorch's ATen operators into the nodes of a graph file."""

# Importing them registers their rules.
from . import (  # noqa: F401
    attention,
    encoder,
    flex,
    grouped,
    index,
    layout,
    pointwise,
    product,
    quantized,
    reduce,
    scan,
    sort,
    window,
)
from .nodes import Node, Unsupported, document, source
from .translate import describe, has_rule, is_bookkeeping, translate

__all__ = ["Node", "Unsupported", "describe", "document", "has_rule", "is_bookkeeping", "source", "translate"]
