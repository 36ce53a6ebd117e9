"""One ATen graph, cut into regions for one set or range of sizes."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._aten import Unsupported, describe
from .._error import Error
from .._library import native
from . import inductor, timing
from .compilation import Compilation
from .options import LOG
from .partition import Partition
from .region import Region
from .screen import slow_operators
from .sizes import Arguments, Sizes

Function = Callable[..., Sequence[Any]]


class Build:
    def __init__(
        self,
        module: fx.GraphModule,
        arguments: Arguments,
        open_sizes: Sizes,
        frozen: set[fx.Node],
        compilation: Compilation,
        role: str,
    ) -> None:
        self._frozen, self._compilation, self._role = frozen, compilation, role
        self._options = options = compilation.options
        device_type, fixed = options.device_type, Sizes(arguments, {})
        kept_out = {node: "excluded" for node in module.graph.nodes if options.exclude and options.excludes(node)}
        partition = Partition(module, fixed, device_type, kept_out)
        unsupported = [why for node, why in partition.left.items() if node not in kept_out]
        if unsupported and not options.fallback:
            raise Error(f"not supported: {'; '.join(_counted(unsupported))}", "unsupported")
        compilation.may_wait |= any(
            torch.Tag.pointwise not in getattr(one.target, "tags", ()) for one in partition.left
        )
        if options.races and (slow := slow_operators(partition, [value for _, value in arguments], options.settings)):
            partition = Partition(module, fixed, device_type, kept_out | slow)
        ranged = self._over_range(partition, open_sizes) if open_sizes.all_open else None
        self.is_ranged = bool(ranged)
        self._partition, self._regions = ranged or (partition, self._regions_of(partition))
        self._uncompiled = self._partition.stitched({region.part: region for region in self._regions}).forward
        self._opaque = [inductor.Opaque(region, region.kernels) for region in self._regions]
        self._compiled: list[inductor.Compiled] = []
        self._has_run = False

    def _regions_of(self, partition: Partition) -> list[Region]:
        is_all = self._role == "inference" and len(partition.parts) == 1 and not partition.left
        return [Region(part, self._frozen, self._compilation, is_all) for part in partition.parts]

    def _over_range(self, fixed: Partition, sizes: Sizes) -> tuple[Partition, list[Region]] | None:
        """Nothing if open sizes would leave more to PyTorch, or if a rule or a graph file needs numbers for them."""
        try:
            partition = Partition(fixed.module, sizes, fixed.device_type, fixed.kept_out)
            regions = self._regions_of(partition)
            for region in regions:
                native.check_graph(region.kernels.text)
        except (TypeError, Unsupported, Error):
            LOG.debug("superopt: the sizes cannot stay open", exc_info=True)
            return None
        return (partition, regions) if len(partition.left) == len(fixed.left) else None

    def run(self, arguments: Arguments) -> tuple[Any, Function | None]:
        """The results, and what to call for these sizes from now on, if that is settled."""
        # Inductor must know which regions lose, and they race on the tensors that a run brings them.
        is_early = self._options.races and self._regions and not self._has_run
        settled = None if is_early else self._finished(arguments)
        results = (settled or self._uncompiled)(*(value for _, value in arguments))
        if not self._has_run:
            self._has_run = True
            self._summarise()
        return results, settled

    def _finished(self, arguments: Arguments) -> Function | None:
        if not self._partition.left and not any(region.is_given_up for region in self._regions):
            return self._uncompiled
        now = Sizes(arguments, {})
        symbols = now.symbols if self.is_ranged else {}
        if found := next((one for one in self._compiled if one.serves(symbols)), None):
            return found.run
        if timing.is_capturing():
            LOG.warning("superopt: PyTorch's share of a graph is captured uncompiled; call it twice before")
            return None
        runners = {
            region.part: region.part.as_traced() if region.is_given_up else opaque
            for region, opaque in zip(self._regions, self._opaque, strict=True)
        }
        values = [node.meta.get("val", value) if symbols else value for node, value in arguments]
        self._compiled.append(inductor.compiled(self._partition.stitched(runners), values, symbols, self._options))
        return self._compiled[-1].run

    def _summarise(self) -> None:
        partition, regions = self._partition, self._regions
        ranges = (f", {dim['name']} from {dim['min']} to {dim['max']}" for dim in partition.sizes.dims)
        warnings = [*(line for region in regions for line in region.warnings), *_whole_copies(partition)]
        is_fine = not partition.left and not warnings and not any(region.deserves_warning for region in regions)
        lines = [f"superopt: {'backward' if self._role == 'backward' else 'forward'} graph" + "".join(ranges)]
        for number, region in enumerate(regions, 1):
            lines.append(f"region {number}: {region.verdict}")
            lines += [f"  {line}" for line in region.proof + region.details if LOG.isEnabledFor(logging.INFO)]
        lines += [f"left to PyTorch: {line}" for line in _counted(list(partition.left.values()))]
        LOG.log(logging.INFO if is_fine else logging.WARNING, "%s", "\n  ".join(lines + _counted(warnings)))


def _whole_copies(partition: Partition) -> list[str]:
    """Updates of a few elements, which a region makes in a copy of the buffer."""
    done = {copy for part in partition.parts for copy in part.write_backs}
    copies = partition.module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    updates = ([*partition.roots(copy)][-1] for copy in copies if copy not in done)
    return [
        f"the update by {describe(update)} copies its whole buffer"
        for update in updates
        if any(update in part.members for part in partition.parts)
        and any(word in describe(update) for word in ("scatter", "index_"))
    ]


def _counted(reasons: list[str]) -> list[str]:
    return [reason if count == 1 else f"{reason}, {count} times" for reason, count in Counter(reasons).items()]
