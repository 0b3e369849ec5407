"""What the link of a checkpoint says of its run, and how that reads in another place."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace

from safelaunch.journal.policy import records
from safelaunch.journal.policy.history import History
from safelaunch.journal.policy.identity import changed_variables
from safelaunch.journal.policy.records import Launched, Record, Saved
from safelaunch.journal.policy.rewriting import with_paths

FORMAT = 1
RECORD_NAME = "safelaunch-record.json"
# Without the words and forms by which scripts look for their own checkpoints.
NAME_PREFIX = "safelaunch-"

# What a resume decides by. The rest is about one machine and its disk.
Carried = (
    records.RunOpened
    | Launched
    | records.LaunchEnded
    | records.AttemptBegan
    | records.AttemptEnded
    | records.OutputSeen
    | records.CallBegan
    | records.CallEnded
    | records.DataFingerprinted
    | records.TrackerRun
    | Saved
    | records.Compacted
)


class LinkRecord(Struct, frozen=True):
    """A stored format: add defaulted fields, and change none."""

    token: str  # tells this link from every other
    run: str
    step: int
    serial: int  # of the newest save
    working_folder: str
    output_folder: str
    folders: dict[int, str]  # by serial: where in the link each save of ours lies
    files: dict[str, tuple[int, int]]  # the manifest of the link
    beside: list[str]  # what looked like a checkpoint in the output folder
    past: list[Carried]


def folders_for(newest: Saved, others: Sequence[Saved]) -> dict[int, str]:
    """Each keeps its name, by which a layout is known."""
    folders = {x.serial: f"earlier/{x.serial}/{PurePath(x.path).name}" for x in others}
    return folders | ({newest.serial: PurePath(newest.path).name} if newest.is_private else {})


def carried(past: Sequence[Record], folders: Mapping[int, str]) -> list[Carried]:
    """Of our own saves, only those in the link."""
    return [
        each
        for each in past
        if isinstance(each, Carried)
        and not (isinstance(each, Saved) and each.is_private and each.serial not in folders)
    ]


def stays_inside(record: LinkRecord) -> bool:
    saved = (name for each in record.past if isinstance(each, Saved) for name in each.files)
    paths = map(PurePath, (*record.files, *record.folders.values(), *saved))
    return not any(path.is_absolute() or ".." in path.parts for path in paths)


def moved(path: str, record: LinkRecord, output_folder: PurePath, cwd: PurePath) -> str | None:
    """Where it is now. None if it may still be the original's."""
    if PurePath(path).is_relative_to(record.output_folder):
        return str(output_folder / PurePath(path).relative_to(record.output_folder))
    if PurePath(path).is_relative_to(record.working_folder) and str(cwd) != record.working_folder:
        return str(cwd / PurePath(path).relative_to(record.working_folder))
    return None


def imported(
    record: LinkRecord, now: Launched, output_folder: PurePath, cwd: PurePath, private: PurePath
) -> list[Record]:
    """The journal of a run that goes on from the link. No other command finds that run."""

    def here(path: str) -> str | None:
        return moved(path, record, output_folder, cwd)

    found: list[Record] = []
    serials = set()
    for each in record.past:
        match each:
            case records.RunOpened():
                found.append(replace(each, loose_key=now.loose_key, beside_sibling=False))
            case Launched():
                launch = replace(each, key="", loose_key="", slurm_job=None, slurm_restart=None)
                found.append(replace(launch, run_folder=each.run_folder and now.run_folder))
            case Saved():
                name = PurePath(each.path).name
                ours = str(private / f"linked-{each.serial}" / name)
                if path := ours if each.serial in record.folders else here(each.path):
                    serials.add(each.serial)
                    found.append(replace(each, path=path))
            case records.CallEnded():
                if {each.save, each.best_save or each.save} <= serials:
                    end_folder = PurePath(now.run_folder, PurePath(each.end_folder).name)
                    found.append(replace(each, end_folder=str(end_folder)))
            case records.OutputSeen() if not here(each.path):
                pass
            case _:
                found.append(with_paths(each, lambda path: here(path) or path))
    return found


def is_of_this_command(record: LinkRecord, now: Launched, script_variables: frozenset[str]) -> bool:
    last = History(record.past).launches[-1]
    changed = changed_variables(last.variables, now.variables)
    return last.portable_key == now.portable_key and changed.isdisjoint(script_variables)


def is_of_run(record: LinkRecord, own: History) -> bool:
    """A run keeps its seed wherever it is continued."""
    theirs = History(record.past).opened
    return bool(own.opened and theirs and own.opened.seed == theirs.seed)


def has_gone_further(record: LinkRecord, own: History) -> bool:
    return is_of_run(record, own) and History(record.past).progress() > own.progress()
