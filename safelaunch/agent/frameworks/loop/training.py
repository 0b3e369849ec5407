"""One training's state: how it stood at first, what to save of it, and how to put that back."""

import io
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from safelaunch.agent.data import passes
from safelaunch.agent.data.check import check_fingerprints
from safelaunch.agent.frameworks.loop import checkpoint, engines, kept_files
from safelaunch.agent.frameworks.loop.checkpoint import Draft
from safelaunch.agent.frameworks.loop.code import Functions
from safelaunch.agent.frameworks.loop.engines import Engine
from safelaunch.agent.frameworks.loop.position import Position
from safelaunch.agent.frameworks.loop.roots import Roots
from safelaunch.agent.graph.census import GraphCensus
from safelaunch.agent.graph.merge import Merge
from safelaunch.agent.graph.rebuild import Target
from safelaunch.agent.graph.writer import Graph
from safelaunch.agent.sharding.costs import checkpoint_bytes
from safelaunch.agent.state import buckets, kinds, slots
from safelaunch.agent.state.census import Census, Scope
from safelaunch.agent.state.kinds import is_a
from safelaunch.agent.state.process import set_torchs_settings, torchs_settings
from safelaunch.agent.state.redone import is_deterministic
from safelaunch.protocol.debug import suppress
from safelaunch.protocol.training import DataCheck, StateRestored

_ADAM_BYTES_PER_WEIGHT = 8
_SPIKE_BYTES = 32 << 20  # of a save of ours: the census, and a chunk at a time
_HELD_BY_AN_ENGINE = (".state", ".param_groups")
_WRITERS = ("torch.utils.tensorboard.writer.SummaryWriter", "tensorboardX.writer.SummaryWriter")


@dataclass
class Names:
    """From the script's text."""

    assigned: Collection[str] = ()
    offsets: Collection[str] = ()


def _scope(roots: Roots, found: Iterable[Engine]) -> tuple[Scope, set[int]]:
    held, hidden = set[int](), dict(roots.hidden)
    for engine in found:
        held.update(map(id, engine.weights()))
        hidden |= dict.fromkeys(map(id, engine.optimizers), _HELD_BY_AN_ENGINE)
    return Scope([roots.used, roots.unused], hidden=hidden), held


def _census(
    roots: Roots, earlier: Census | None = None, found: Iterable[Engine] = ()
) -> GraphCensus:
    scope, held = _scope(roots, found)
    return GraphCensus(scope, earlier, held)


def _weights_in(census: Census) -> list[Any]:
    tensors = (each for each in census.objects.values() if is_a(each, torch.Tensor))
    return [each for each in tensors if each.is_leaf and each.requires_grad]


def _flush_logs(census: Census) -> None:
    """The process is killed once it has saved."""
    for each in census.objects.values():
        with suppress(OSError, ValueError):
            if (is_a(each, io.IOBase) and each.writable()) or kinds.is_from(type(each), _WRITERS):
                each.flush()


class Training:
    def __init__(self, number: int, roots: Roots, engine: Engine | None = None) -> None:
        """`engine` is a framework's own way to save."""
        self.number = number
        self._engine = engine
        census = _census(roots)
        self.functions = Functions(census.objects.values())
        weights = _weights_in(census)
        modules = (each for each in census.objects.values() if is_a(each, torch.nn.Module))
        self.state_bytes = checkpoint_bytes(weights, modules, _ADAM_BYTES_PER_WEIGHT)
        # Lightning builds its whole file in memory.
        self.spike_bytes = _SPIKE_BYTES + self.state_bytes * bool(engine)
        self._baseline = census.let_go()
        self._settings = torchs_settings()
        self._lengths: dict[tuple[str, ...], int] = {}
        self._restored = Position(number, 0, 0)

    def note_lengths(self, roots: Roots) -> None:
        """After a step: what has grown from here to a save may be a leak."""
        self._lengths = _census(roots, self._baseline).lengths()

    def _engines(self, roots: Roots) -> list[Engine]:
        if self._engine:
            return [self._engine]
        return (
            engines.engines_in(_census(roots, self._baseline)) if engines.may_be_sharded() else []
        )

    def draft(
        self,
        roots: Roots,
        names: Names,
        position: Position,
        optimizer: Any,
        most_growth_bytes: int | None,
    ) -> tuple[Draft, list[Engine]]:
        """Raises LookupError if the census does not reach the optimizer that has just stepped."""
        found = self._engines(roots)
        now = _census(roots, self._baseline, found)
        if not (found or optimizer is None or now.mark(optimizer) in now.nodes):
            raise LookupError("no variable of the script's leads to its optimizer")
        _flush_logs(now)
        graph = Graph(self._baseline, now, names.assigned, roots.modules)
        if most_growth_bytes is not None:
            graph.leave_out_growth(self._lengths, most_growth_bytes)
        models = list(filter(buckets.does_order_matter, now.objects.values()))
        groupings = list(filter(None, map(buckets.regrouped, models))) or self._restored.buckets
        unsearched = now.unsearched and slots.shown(now.unsearched)
        doubts = {
            f"we could not search `{unsearched}` for state": unsearched,
            "another thread reads ahead from a loader": passes.in_other_threads(),
            buckets.DOUBT: len(models) > len({sum(map(len, each)) for each in groupings}),
        }
        facts = {
            "doubts": [doubt for doubt, holds in doubts.items() if holds],
            "offsets": sorted(names.offsets),
            "settings": dict(torchs_settings().items() - self._settings.items()),
        }
        written = sorted({*kept_files.written(), *self._restored.written})
        position = replace(position, yields=graph.generators, written=written, buckets=groupings)
        return Draft(graph, position, facts), found

    def _target(
        self, roots: Roots, position: Position, found: Iterable[Engine], **options: Any
    ) -> Target:
        scope, held = _scope(roots, found)
        viewer = GraphCensus(Scope([], hidden=scope.hidden), held=held)
        written = kept_files.with_folders(position.written)
        return Target(roots.all, roots.set, roots.has_frame_for, viewer, written, **options)

    def restore_early(
        self,
        folder: str,
        position: Position,
        roots: Roots,
        needed: Collection[str],
        not_these: Collection[str],
        settings_changed: bool,
    ) -> None:
        with checkpoint.opened(folder) as (saved, _):
            target = self._target(roots, position, (), settings_changed=settings_changed)
            Merge(saved, target, is_early=True).run_early(needed, not_these)

    def restore(
        self,
        folder: str,
        position: Position,
        roots: Roots,
        settings_changed: bool,
        announce: Callable[[list[str], str], None],
    ) -> StateRestored:
        """`announce` gets the traits and the check of the data. Raises MisfitError."""
        self._restored, found = position, self._engines(roots)
        census = _census(roots, self._baseline, found)
        device = next((each.device for each in _weights_in(census)), torch.device("cpu"))
        engines_own = [id(each) for engine in found for each in engine.optimizers]
        for optimizer in engines.optimizers_in(census):
            if id(optimizer) not in engines_own:  # an older one, from the script's own checkpoint
                optimizer.state.clear()
        del census
        with checkpoint.opened(folder) as (saved, facts):
            options = {"settings_changed": settings_changed, "offsets": facts["offsets"]}
            merge = Merge(saved, self._target(roots, position, found, **options))
            loaders = merge.loaders()
            checks = {check_fingerprints(x.dataset, place.fingerprints) for x, place in loaders}
            traits = [trait for _, place in loaders for trait in place.traits]
            traits += (trait for engine in found for trait in engine.traits)
            has_changed = DataCheck.CHANGED in checks
            announce(traits, DataCheck.CHANGED if has_changed else DataCheck.NOT_COMPARED)
            for engine in found:
                engine.load(folder)
            set_torchs_settings(facts["settings"])
            merged = merge.run(lambda own: any(checkpoint.gather(own)))
        reasons = [*merged.outcome.reasons(), *dict.fromkeys(merged.doubts), *facts["doubts"]]
        return StateRestored(reasons, True, merged.has_position, is_deterministic(device))
