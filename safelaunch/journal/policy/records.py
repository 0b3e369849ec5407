"""The journal's records. This is a stored format: add kinds and defaulted fields, change none."""

from pathlib import PurePath
from typing import Any

from msgspec import Struct, field

OWN_PREFIX = "own:"  # before its name, in the adjustments
FORMAT_VERSION = 1
LOOP_CALL = -1  # stands for a hand-written loop, where others count `Trainer.train()` calls


def call_of_training(training: int) -> int:
    """For our own checkpoints of a loop. The script's own saves are all of `LOOP_CALL`."""
    return LOOP_CALL - 1 - training


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    time_s: float = 0.0


class RunOpened(Record, tag="run_opened", frozen=True):
    format: int
    script: str
    seed: int
    loose_key: str = ""  # the run's key, with timestamps in the command left out
    beside_sibling: bool = False  # another launch of the same command was running


class Launched(Record, tag="launched", frozen=True):
    pid: int
    host: str
    script_digest: str
    variables: dict[str, str]  # 16 bits of each variable's hash: enough to see a change
    config_digest: str = ""
    slurm_job: str | None = None
    slurm_restart: str | None = None
    run_folder: str = ""  # where this journal lay
    key: str = ""  # of its command, which may differ from the first launch's
    loose_key: str = ""
    array_task: str | None = None
    has_heartbeat: bool = False  # release 0.1 had only a lock on the journal
    portable_key: str = ""  # `key`, without where the project and its output folder lie


class Relocated(Record, tag="relocated", frozen=True):
    """The journal was copied or moved. What earlier records name outside `root` is not ours."""

    root: str
    tag: str  # tells our folders outside it from those of the original


class AttemptBegan(Record, tag="attempt_began", frozen=True):
    adjustments: dict[str, int]
    changes: list[str]
    resumed_from: str | None
    number: int = 0  # 0: one more than the last
    first_step: int | None = None  # that of the checkpoint
    config_files: dict[str, str] = {}  # the digest of each that the command names
    boot_id: str = ""


class AttemptEnded(Record, tag="attempt_ended", frozen=True):
    cause: str
    adjustments: dict[str, int]  # as the attempt ran
    next_adjustments: dict[str, int]
    phase: str | None = None
    rank: int | None = None
    step: int | None = None
    peak_bytes_by_phase: dict[str, int] = {}
    sign: str | None = None
    limit_bytes: int = 0
    limit_source: str = ""
    shortfall_bytes: int = 0
    last_step: int | None = None  # the furthest that any rank got
    unloadable_save: int | None = None  # its serial
    ignored_checkpoint: bool = False  # it began to train without the one that it was offered


class LeakNamed(Record, tag="leak_named", frozen=True):
    """What grows from step to step, in the words that the user saw. The latest holds."""

    text: str


class LaunchEnded(Record, tag="launch_ended", frozen=True):
    outcome: str
    advice: tuple[str, ...] = ()  # as it was printed


class Estimated(Record, tag="estimated", frozen=True):
    """The plan's likely peaks for this launch, with its remedies."""

    peak_bytes_by_phase: dict[str, int]


class Joined(Record, tag="joined", frozen=True):
    """The run spans several nodes, each with a journal of its own."""

    run: str  # the same in all of them
    node: int
    nodes: int


class DiskProbed(Record, tag="disk_probed", frozen=True):
    folder: str
    is_shared: bool  # with node 0


class PassedOver(Record, tag="passed_over", frozen=True):
    """What some other node lacks. It holds until the next launch, which looks again."""

    saves: list[int]
    ended_calls: list[int]


class WentPassive(Record, tag="stood_back", frozen=True):
    """We cannot see the whole job, so what we know of its saves is not to be acted on."""

    reason: str


class OutputSeen(Record, tag="output_seen", frozen=True):
    path: str
    names_before: list[str]


class CallBegan(Record, tag="call_began", frozen=True):
    call: int
    rank: int
    description: dict[str, str]
    traits: list[str]
    started_from: str | None = None
    output_folder: str | None = None
    cannot_resume: str | None = None


class DataFingerprinted(Record, tag="data_fingerprinted", frozen=True):
    """What a rank has seen of the samples that training fetched."""

    call: int
    rank: int
    traits: list[str]
    batches: list[dict[str, Any]]
    is_of_a_view: bool


class CallEnded(Record, tag="call_ended", frozen=True):
    call: int
    save: int  # serial of the save with its end state
    best_save: int | None
    end_folder: str
    results: dict[int, dict[str, Any]]  # by rank
    callbacks: dict[int, dict[str, Any]]  # no longer filled: the state files have them


class SaveBegan(Record, tag="save_began", frozen=True):
    path: str
    existed: bool
    over_foreign_files: bool = False  # no longer written
    is_private: bool = False
    is_observed: bool = False  # each file that it writes gets a record first
    was_empty: bool = False
    is_of_files: bool = False  # plain `torch.save` calls into this folder
    continues: int | None = None  # the serial of the files that were saved at this step already
    is_safety: bool = False


class FileWritten(Record, tag="file_written", frozen=True):
    """The latest save in the folder is about to write this file."""

    folder: str
    name: str
    before: tuple[int, int, int] | None  # the inode, size and time of what lay there
    is_added: bool  # by the script around the save, and not by the call itself


class SaveDisowned(Record, tag="save_disowned", frozen=True):
    """What a rank wrote there is no checkpoint, whole or torn."""

    path: str


class Saved(Record, tag="saved", frozen=True):
    """Every rank finished. A later record with the same serial replaces this one."""

    serial: int
    path: str
    call: int
    step: int
    ranks: int | None  # None: a layout that we do not know
    files: dict[str, tuple[int, int]]
    boot_id: str
    sealed: bool = False
    problem: str | None = None
    is_adopted: bool = False  # the run started from it, and did not write it
    is_private: bool = False  # we asked for it, and it lies outside the output folder
    is_last: bool = False
    epoch_end_pending: bool = False
    traits: tuple[str, ...] = ()
    callbacks: dict[int, dict[str, Any]] = {}  # this and the next are no longer written
    samplers: dict[int, dict[str, str]] = {}
    # A private save of a call that had yet to end.
    is_emergency: bool = field(default=False, name="is_rescue")
    is_safety: bool = False  # such a one, after which the training went on
    had_no_output: bool = False  # the script had yet to make its output folder
    mark: tuple[int, ...] = ()  # its name on every node, in a job on several
    only_ranks: tuple[int, ...] | None = None  # those whose files a node-local folder holds
    # Of `files`, those that we saw the call write, and the script add. The rest are from a listing.
    written: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    was_empty: bool = False  # its folder, when it began
    was_renamed: bool = False
    is_cut_short: bool = False  # the call returned, but the script had yet to complete it
    # For plain `torch.save` calls:
    entry: str = "."  # what the script is handed
    holds: tuple[str, ...] = ()
    counters: dict[str, int] = {}  # at the top of the value in `entry`
    is_export: bool = False  # no script would resume from it, or we have given ours up

    @property
    def is_usable(self) -> bool:
        return not (self.problem or self.is_export)

    @property
    def location(self) -> str:
        return self.within(self.path)

    def within(self, copy: str) -> str:
        return str(PurePath(copy, self.entry))

    @property
    def is_ours_of_a_loop(self) -> bool:
        return self.call < LOOP_CALL

    @property
    def our_kind(self) -> str:
        return f"{'safety' if self.is_safety else 'rescue'} checkpoint"

    @property
    def is_end_state(self) -> bool:
        return self.is_private and not self.is_emergency


class Kept(Record, tag="kept", frozen=True):
    serial: int
    backup: str | None = field(name="twin")  # None: released


class Linked(Record, tag="linked", frozen=True):
    """We are about to make this folder in the output folder, or have imported the run from it."""

    path: str
    token: str
    folders: dict[int, str]  # by serial: where in it each save of ours lies
    files: dict[str, tuple[int, int]]


class Unlinked(Record, tag="unlinked", frozen=True):
    """What was ours in the latest link is gone."""


class Flushed(Record, tag="flushed", frozen=True):
    """What this node held of the save has reached the disk."""

    serial: int


class FileReadBack(Record, tag="file_read_back", frozen=True):
    """A file of a save that was not flushed has been read in full, under another boot."""

    serial: int
    name: str
    version: tuple[int, int, int]
    problem: str | None = None  # it holds until the next launch, since a disk's error may pass


class HadRoom(Record, tag="had_room", frozen=True):
    """The disk has had room for a save beside the last one's backup."""


class PutBack(Record, tag="put_back", frozen=True):
    serial: int


class SetAside(Record, tag="set_aside", frozen=True):
    path: str
    to: str
    is_disposable: bool  # no longer believed: it went by a listing
    is_leftover: bool = False  # no checkpoint, but a script may want an empty folder
    torn: tuple[str, ...] = ()  # files in `to` that we saw a torn save write, and may delete


class Sampled(Record, tag="sampled", frozen=True):
    """The highest use of memory since the last of these."""

    used_bytes: int
    limit_bytes: int = field(name="ceiling_bytes")
    phase: str
    step: int | None = None
    bytes_by_rank: dict[int, int] = {}  # resident and anonymous, without the rank's workers


class Compacted(Record, tag="compacted", frozen=True):
    """What the records that were dropped before this one added up to."""

    displaced: list[int]
    script_amends_saves: bool
    latest_torn: str | None  # no longer believed


class TrackerRun(Record, tag="tracker_run", frozen=True):
    key: str
    run: str
