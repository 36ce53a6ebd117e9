"""The options of the back end, checked."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from torch import fx

from .._error import Error
from .._settings import Settings

LOG = logging.getLogger("superopt")
_OF_SEARCH = ("target", "budget", "tune", "seed", "numerics", "cache", "max_workspace", "freeze")
_NAMES = ("device", "fallback", "exclude", "save", "mode", *_OF_SEARCH)


@dataclass(frozen=True)
class Options:
    settings: Settings
    fallback: bool
    exclude: frozenset[str]
    save: Path | None
    # Inductor's configuration for the mode.
    inductor: Mapping[str, Any]

    @property
    def device_type(self) -> str:
        return "cpu" if self.settings.emulated else "cuda"

    @property
    def races(self) -> bool:
        """Whether kernels must beat PyTorch's to be kept."""
        return self.fallback and not self.settings.emulated

    @property
    def replays(self) -> bool:
        return bool(self.inductor.get("triton.cudagraphs")) and not self.settings.emulated

    def excludes(self, node: fx.Node) -> bool:
        """By its own name, or by that of the call that it came from, such as `linear`."""
        calls = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack") or []
        targets = getattr(node.target, "overloadpacket", None), *(call for _, call in calls[-1:])
        return any(getattr(target, "__name__", target) in self.exclude for target in targets)


def parse(options: Mapping[str, Any], mode: str | None) -> Options:
    for name in options.keys() - _NAMES:
        raise Error(f"there is no option {name!r}; the options are {', '.join(_NAMES)}")
    if not isinstance(fallback := options.get("fallback", True), bool):
        raise Error(f"fallback must be True or False, and is {fallback!r}")
    of_search = {name: options[name] for name in _OF_SEARCH if name in options}
    parsed = Options(
        Settings(str(options.get("device", "cuda")), **of_search, any_samples=True, wait_first=True),
        fallback,
        _operators(options.get("exclude", ())),
        _folder(options.get("save")),
        _configuration(mode or options.get("mode") or "default"),
    )
    if parsed.settings.freeze and parsed.replays:
        LOG.warning("superopt: freeze is ignored with this mode, whose replays would not notice new weights")
        return replace(parsed, settings=replace(parsed.settings, freeze=False))
    return parsed


def _operators(given: Any) -> frozenset[str]:
    """Each is a name, with or without `aten.` and an overload, or an operator or function that has one."""
    names = set()
    for one in given if isinstance(given, list | tuple | set | frozenset) else [given]:
        spelled = one if isinstance(one, str) else getattr(one, "__name__", repr(one))
        name = spelled.replace("::", ".").removeprefix("torch.ops.").removeprefix("aten.").partition(".")[0]
        if not isinstance(getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket):
            raise Error(f'exclude takes names of ATen operators, such as "cumsum", and {spelled!r} is none')
        names.add(name)
    return frozenset(names)


def _folder(given: Any) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise Error(f"save must be the path of a folder, and is {given!r}")
    try:
        Path(given).mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise Error(f"save: cannot make the folder {given}: {cause.strerror}", "io") from None
    return Path(given).absolute()


def _configuration(mode: Any) -> Mapping[str, Any]:
    modes = torch._inductor.list_mode_options()
    if not isinstance(mode, str) or mode not in modes:
        LOG.warning("superopt: mode=%r is ignored; the modes are %s", mode, ", ".join(modes))
        return {}
    return dict(modes[mode])
