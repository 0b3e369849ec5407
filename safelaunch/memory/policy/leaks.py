"""Who is to blame for a rise, from what the processes have answered, and the words for it."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean

from msgspec import Struct

from safelaunch.protocol.leaks import LOOKS_COMPARED, Grown, Holder
from safelaunch.sizes import KIB, MIB
from safelaunch.wording import name_ranks, plural

_LEAST_SHARE = 0.2  # of the rise, for a cause to be named
_ENOUGH_SHARE = 0.7
_MOST_CAUSES = 3
_MOST_RANKS_LISTED = 4
_MOST_LOOKS_AWAITED = 6
_USUAL_BYTES_PER_GRAPH_NODE = KIB  # a Llama's take 600 bytes with torch 2.13
_MOST_BYTES_PER_GRAPH_NODE = 16 * KIB  # apart from its saved tensors; more is not the graph's doing


class Kind(enum.Enum):
    """From the best known to the least."""

    HOLDER = enum.auto()
    GUESSED_HOLDER = enum.auto()
    COPIED = enum.auto()
    OTHER_OBJECTS = enum.auto()
    ALLOCATOR = enum.auto()
    NATIVE = enum.auto()
    UNEXAMINED = enum.auto()
    PROCESS = enum.auto()


class Process(Struct, frozen=True):
    own_bytes_per_step: float  # as seen from outside
    grown: Grown | None = None
    rank: int | None = None
    is_worker: bool = False
    program: str = ""


class _Part(Struct, frozen=True):
    """Of one process's growth."""

    kind: Kind
    subject: str
    bytes_per_step: float
    detail: str = ""


class Cause(Struct, frozen=True):
    kind: Kind
    subject: str  # the same in each attempt
    bytes_per_step: float  # in all processes
    text: str


def _format_rate(bytes_per_step: float) -> str:
    unit_bytes, unit = (KIB, "KiB") if bytes_per_step < MIB else (MIB, "MiB")
    count = bytes_per_step / unit_bytes
    return f"{round(count, 1 if count < 10 else 0):,g} {unit} a step"


def _named(holder: Holder) -> str:
    return f"`{holder.name}` in {holder.file}" if holder.file else f"`{holder.name}`"


def _contents(holder: Holder) -> str:
    if not holder.has_graphs:
        return holder.contents
    if holder.contents:
        return f"{holder.contents}, kept with their autograd graphs"
    return "it is kept with its autograd graph"


def _guess(holder: Holder, bytes_per_step: float, reason: str) -> _Part:
    detail = "; ".join(filter(None, (_contents(holder), f"a guess, since {reason}")))
    return _Part(Kind.GUESSED_HOLDER, _named(holder), bytes_per_step, detail)


def _blame_the_rest(grown: Grown, held: float, rest: float, is_worker: bool) -> Iterator[_Part]:
    """`rest` is in use, and no holder is known to have it."""
    if is_worker:
        detail = "we could not trace it to a variable there, and looked no further"
        yield _Part(Kind.PROCESS, "the loader workers", rest, detail)
        return
    if grown.python_bytes_per_step is None:
        detail = "it may be native, or Python objects that were not examined"
        yield _Part(Kind.UNEXAMINED, "memory that we could not trace to a variable", rest, detail)
        return
    others = min(rest, max(0, grown.python_bytes_per_step - held))
    subject = "Python objects that we could not trace to a variable"
    yield _Part(Kind.OTHER_OBJECTS, subject, others, "a library's, perhaps, or garbage")
    if grown.unsized_type:
        subject = "memory that no Python object is seen to hold"
        detail = (
            f"it may be native, or behind the ever more objects of the type "
            f"`{grown.unsized_type}`, whose size cannot be read"
        )
        yield _Part(Kind.OTHER_OBJECTS, subject, rest - others, detail)
        return
    detail = ""
    if (used := grown.malloc_used_bytes_per_step) is not None:
        is_mallocs = used - held - others > (rest - others) / 2
        detail = "C code took it with malloc and has not freed it"
        detail = detail if is_mallocs else "it is not from glibc's malloc"
    yield _Part(Kind.NATIVE, "native memory that no Python object holds", rest - others, detail)


def _parts_of(grown: Grown, is_worker: bool) -> Iterator[_Part]:
    holders = [Holder(**each) for each in grown.holders]
    held = sum(each.bytes_per_step for each in holders)
    rest = max(0, grown.own_bytes_per_step - held)
    slack = min(rest, grown.malloc_free_bytes_per_step or 0)
    rest -= slack
    suspect = max(holders, key=lambda each: each.unsized_per_step, default=None)
    if suspect and suspect.unsized_per_step and suspect.bytes_per_step < rest + slack:
        most_bytes = suspect.unsized_per_step * _MOST_BYTES_PER_GRAPH_NODE
        if suspect.has_graphs and (suspect.has_unread_graph or rest <= max(most_bytes, slack)):
            reason = "a graph's own size cannot be read"
            yield _guess(suspect, suspect.bytes_per_step + rest + slack, reason)
            holders.remove(suspect)
            rest = slack = 0
        elif not suspect.has_graphs:
            reason = "it gains objects whose size cannot be read"
            yield _guess(suspect, suspect.bytes_per_step + rest, reason)
            holders.remove(suspect)
            rest = 0
    for each in holders:
        in_nodes = min(rest, each.unsized_per_step * each.has_graphs * _USUAL_BYTES_PER_GRAPH_NODE)
        rest -= in_nodes
        yield _Part(Kind.HOLDER, _named(each), each.bytes_per_step + in_nodes, _contents(each))
    detail = "glibc keeps memory that has been freed, between blocks that are still in use"
    yield _Part(Kind.ALLOCATOR, "the allocator's heap", slack, detail)
    yield from _blame_the_rest(grown, held, rest, is_worker)
    detail = "reading a Python object copies the page that a worker shared with its rank"
    if largest := grown.most_objects_in and Holder(**grown.most_objects_in):
        contents = f" ({largest.contents})" if largest.contents else ""
        detail += f"; probably {_named(largest)}{contents}"
    subject = "the loader workers' copies of shared pages"
    yield _Part(Kind.COPIED, subject, grown.copied_bytes_per_step, detail)


def _parts_in(process: Process) -> Iterator[_Part]:
    if process.grown:
        yield from _parts_of(process.grown, process.is_worker)
        return
    if process.rank is not None:
        subject = "the training process"
    else:
        subject = "the loader workers" if process.is_worker else f"the program `{process.program}`"
    detail = "what holds the memory there was not examined"
    yield _Part(Kind.PROCESS, subject, process.own_bytes_per_step, detail)


def _cause(found: Sequence[tuple[Process, _Part]], ranks_here: int, of_job: float) -> Cause:
    first, part = found[0]
    rates = [each.bytes_per_step for _, each in found]
    numbers = sorted(each.rank for each, _ in found if each.rank is not None)
    rate, where = mean(rates), ""
    if first.rank is None:
        # A page that only two workers share becomes private to both when one of them copies it.
        rate = min(sum(rates), of_job) if part.kind is Kind.COPIED else sum(rates)
        if first.is_worker and part.kind not in (Kind.COPIED, Kind.PROCESS):
            where = f" in {plural(len(found), 'loader worker')}"
    elif len(numbers) > 1:
        is_listed = len(numbers) < ranks_here and len(numbers) <= _MOST_RANKS_LISTED
        where = f" in each of {name_ranks(numbers) if is_listed else f'{len(numbers)} ranks'}"
    elif ranks_here > 1 or first.rank:
        where = f" in {name_ranks(numbers)}"
    verb = "probably grew" if part.kind is Kind.GUESSED_HOLDER else "grew"
    text = f"{part.subject} {verb} by {_format_rate(rate)}{where}"
    return Cause(part.kind, part.subject, sum(rates), ": ".join(filter(None, (text, part.detail))))


def causes_of(bytes_per_step: float, processes: Sequence[Process]) -> list[Cause]:
    """The best known come first. Empty if it is not these processes that grow."""
    alike: dict[tuple[Kind, str, bool], list[tuple[Process, _Part]]] = defaultdict(list)
    least = bytes_per_step * _LEAST_SHARE
    for process in processes:
        for part in _parts_in(process):
            if part.bytes_per_step >= least / len(processes):
                alike[part.kind, part.subject, process.rank is None].append((process, part))
    ranks_here = sum(each.rank is not None for each in processes)
    found = (_cause(each, ranks_here, bytes_per_step) for each in alike.values())
    chosen: list[Cause] = []
    for cause in sorted(found, key=lambda each: (each.kind.value, -each.bytes_per_step)):
        is_explained = sum(each.bytes_per_step for each in chosen) >= bytes_per_step * _ENOUGH_SHARE
        if cause.bytes_per_step >= least and (cause.kind is Kind.HOLDER or not is_explained):
            chosen.append(cause)
    return chosen[:_MOST_CAUSES]


def wants_sweep(causes: Sequence[Cause]) -> bool:
    return any(each.kind is Kind.UNEXAMINED for each in causes)


def is_settled(causes: Sequence[Cause], looks_asked: int, looks_answered: int) -> bool:
    """Whether more looks would tell no more."""
    has_enough = looks_answered >= LOOKS_COMPARED and not wants_sweep(causes)
    return has_enough or looks_asked >= _MOST_LOOKS_AWAITED


def finding(causes: Sequence[Cause]) -> str:
    return "; and ".join(each.text for each in causes)


def is_news(causes: Sequence[Cause], earlier_finding: str | None) -> bool:
    """An attempt that has found out less does not take the place of one that found out more."""
    if earlier_finding is None:
        return True
    known = (each for each in causes if each.kind not in (Kind.UNEXAMINED, Kind.PROCESS))
    return any(each.subject not in earlier_finding for each in known)


def notice(causes: Sequence[Cause], runs_out_at: int, last_step: int | None) -> str:
    forecast = f"at this rate host RAM would run out at about step {runs_out_at}"
    if last_step is not None and last_step < runs_out_at:
        forecast += f", after this training's last step, {last_step}"
    return "\n".join([f"memory is leaking: {finding(causes)}", forecast])
