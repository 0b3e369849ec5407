"""Builds an attempt from the features' parts, giving each what it uses."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safelaunch.causes import MEMORY_CAUSES
from safelaunch.checkpoints.flush import FLUSHING
from safelaunch.checkpoints.handlers.call_ends import CallEndHandler
from safelaunch.checkpoints.handlers.calls import CallHandler
from safelaunch.checkpoints.handlers.emergency import EmergencySave
from safelaunch.checkpoints.handlers.guard import ResumeGuard
from safelaunch.checkpoints.handlers.loop_checkpoints import LoopCheckpointHandler
from safelaunch.checkpoints.handlers.loops import LoopHandler
from safelaunch.checkpoints.handlers.safety import SafetySaves
from safelaunch.checkpoints.handlers.verdicts import Verdicts
from safelaunch.checkpoints.manager import CheckpointManager
from safelaunch.checkpoints.policy.calls import is_memory_tight
from safelaunch.checkpoints.policy.loops import Copy
from safelaunch.checkpoints.policy.resume import has_second_chance
from safelaunch.errors import best_effort
from safelaunch.failures.hangs import HangWatch
from safelaunch.failures.oom_evidence import OomEvidence
from safelaunch.failures.policy.outcome import Reported
from safelaunch.failures.post_mortem import PostMortem
from safelaunch.job.policy import ScriptHints
from safelaunch.journal.file import Journal
from safelaunch.journal.mailbox import Mailbox
from safelaunch.loading.handler import LoadHandler
from safelaunch.memory.containment import Containment
from safelaunch.memory.gauge import Gauge, Timeline
from safelaunch.memory.handler import MemoryHandler
from safelaunch.memory.leaks import LeakFinder
from safelaunch.memory.watchdog import Spikes, Watchdog
from safelaunch.multinode.one_node import Nodes
from safelaunch.plan.planner import Planner
from safelaunch.protocol import SOCKET_NAME
from safelaunch.protocol.process import FEATURE_OFF_PREFIX
from safelaunch.protocol.safety import SAFETY_FEATURE
from safelaunch.ranks.registry import RankRegistry
from safelaunch.ranks.server import Server
from safelaunch.ranks.tree import ProcessTree
from safelaunch.remedies.row import Adjustments
from safelaunch.remedies.table import merged
from safelaunch.settings import Settings
from safelaunch.sharding.handler import EngineHandler
from safelaunch.supervisor.attempt import Attempt, Duty
from safelaunch.supervisor.control import Control
from safelaunch.supervisor.monitor import (
    MemoryMonitor,
    TimeMonitor,
    find_hang,
    find_other_nodes_wish,
    follow_leaks,
    make_safety_saves,
)
from safelaunch.supervisor.reports import NoteHandler, UsageHandler
from safelaunch.supervisor.routing import Router
from safelaunch.supervisor.runtime import Runtime
from safelaunch.supervisor.signals import JobSignals, Signals

if TYPE_CHECKING:
    from safelaunch.slurm.time_limit import TimeLimit

_SILENCE_WORTH_A_LINE_S = 120
_LEAKS = "naming a leak"


def build_attempt(
    adjustments: Adjustments,
    handed: Copy | None,
    ours_to_use: Sequence[Copy],  # checkpoints of a hand-written loop
    *,
    settings: Settings,
    hints: ScriptHints,
    journal: Journal,
    mailbox: Mailbox,
    manager: CheckpointManager,
    guard: ResumeGuard,
    nodes: Nodes,
    runtime: Runtime,
    tree: ProcessTree,
    signals: Signals,
    containment: Containment,
    planner: Planner,
    spikes: Spikes,
    time_limit: "TimeLimit | None",
    say: Callable[[str], None],
    report: Callable[[str], None],
) -> Attempt:
    runtime.restore(say)
    history, launcher_is_the_job = journal.history, settings.launcher == "none"
    checkpoint_dir = settings.checkpoint_dir and Path(os.path.realpath(settings.checkpoint_dir))
    seed = history.opened.seed if history.opened else 0
    registry = RankRegistry(seed, adjustments, launcher_is_the_job, runtime.folder)

    gauge = Gauge(containment, tree, os.environ)
    began_s = gauge.last.time_s
    timeline = Timeline(journal, began_s)
    oom_evidence = OomEvidence(containment, tree, gauge.last)
    watchdog = Watchdog(spikes, registry.clock, containment.group, gauge.last)
    hangs = HangWatch(
        runtime.folder, tree, registry.clock, nodes, settings.stall_timeout, say, report
    )

    def adjustments_now() -> Adjustments:
        return merged(adjustments, planner.late_adjustments)

    def is_end_state_wanted() -> bool:
        ran_out = any(each.cause in MEMORY_CAUSES for each in history.endings)
        peak_bytes = max(timeline.peak_bytes_by_phase.values(), default=0)
        return hints.trains_repeatedly or is_memory_tight(peak_bytes, containment.budget, ran_out)

    loads = LoadHandler(
        share_weights=settings.share_weights,
        adjustments=adjustments,
        scratch_name=runtime.scratch_name,
        headroom_bytes=gauge.headroom_bytes,
        say=say,
    )
    engines = EngineHandler(settings, history, say, adjustments_now, gauge.headroom_bytes)
    calls = CallHandler(journal, manager, guard, hints, nodes, say, adjustments_now)
    loop = LoopHandler(history, guard, hints, nodes, say, checkpoint_dir, handed)
    emergency_save = EmergencySave(history, manager, hints, nodes, say, registry, calls)
    notes, uses = NoteHandler(journal, guard, calls, say), UsageHandler()
    headroom = MemoryHandler(gauge)
    leaks = LeakFinder(registry, tree, journal, runtime.folder, bool(containment.group), say)
    has_fallback = bool(handed and (hints.loop_can_resume or checkpoint_dir))
    verdicts = Verdicts(nodes, say, adjustments_now)
    ours = LoopCheckpointHandler(
        history, manager, guard, hints, nodes, registry, say, verdicts, ours_to_use, has_fallback
    )
    safety = SafetySaves(
        every=settings.checkpoint_every,
        has_failed=FEATURE_OFF_PREFIX + SAFETY_FEATURE in adjustments,
        loop_can_resume=bool(hints.loop_can_resume or checkpoint_dir),
        journal=journal,
        manager=manager,
        nodes=nodes,
        registry=registry,
        calls=calls,
        watchdog=watchdog,
        can_save=lambda: emergency_save.can_save,
        has_ram_for=lambda save: watchdog.has_room_to_save(save, engines.least_save_spike_bytes),
        say=say,
    )
    checkpoint_folders, file_saves_in = loop.where_to_look()

    def about_checkpoints() -> dict[str, Any]:
        return {
            "checkpoint_folders": checkpoint_folders,
            "file_saves_in": file_saves_in,
            "saves_loops": settings.save_loops and not history.passive_reason,
            "loop_checkpoints": ours.folders(),
            "settings_changed": ours.have_settings_changed(),
            "run_folder": str(journal.folder),
        }

    registry.about_checkpoints = about_checkpoints

    def confirm_claim(*_: object) -> bool:
        journal.confirm_claim()  # a handler may move files before it journals anything
        return False

    control = Control(mailbox, history, manager, registry, gauge, safety, emergency_save, say)
    handlers = (
        confirm_claim,
        registry.handle,
        planner.handle,
        notes.handle,
        uses.handle,
        headroom.handle,
        leaks.handle,
        emergency_save.handle,
        safety.handle,
        loop.handle,
        ours.handle,
        calls.handle,
        CallEndHandler(journal, manager, calls, nodes, is_end_state_wanted).handle,
        nodes.save_handler(calls, hints.loads_from_folder).handle,
        loads.handle,
        engines.handle,
        control.handle,
    )
    router = Router(
        handlers, (registry.drop, loads.drop, engines.drop), history, registry, nodes, say
    )

    def reported() -> Reported:
        usage = replace(
            uses.usage(),
            engine=engines.usage(),
            unshared_copies=loads.unshared_copies,
            concurrent_loads=loads.concurrent_loads,
        )
        return Reported(
            usage=usage,
            failed_feature=uses.failed_feature or (SAFETY_FEATURE if safety.is_saving else None),
            shared_weights=loads.has_shared,
            model_folder=notes.model_folder,
            saved_step=emergency_save.saved_step,
            growth_bytes_per_step=watchdog.growth_bytes_per_step,
            ignored_checkpoint=loop.has_ignored_checkpoint,
            can_save_loop=safety.is_young,
            safety_takes_disk=safety.takes_disk,
            advice_by_rank=headroom.advice_by_rank,
        )

    def after_success() -> None:
        ours.check_resumed()
        with best_effort(_LEAKS, say):
            leaks.after_success()

    def mind_silence(now_s: float, _: object) -> None:
        registry.clock.tick(now_s, registry.ranks())
        if not registry.ranks() and now_s - began_s > _SILENCE_WORTH_A_LINE_S:
            say("no rank has reported in, so we cannot see this job's steps or saves")

    memory = MemoryMonitor(
        registry,
        tree,
        containment,
        gauge,
        watchdog,
        oom_evidence,
        timeline,
        emergency_save,
        adjustments,
        is_watchdog_on=settings.watchdog,
        shared_memory_bytes=lambda: loads.shared_memory_bytes,
        engine_spike_bytes=lambda: engines.least_save_spike_bytes,
        has_second_chance=lambda: has_second_chance(
            history, hints, bool(checkpoint_dir), settings.retries
        ),
    )
    duties = [
        Duty("a look at the ranks' progress", mind_silence),
        Duty("a measurement", memory.tick),
        Duty(_LEAKS, lambda _, stop: follow_leaks(memory, leaks, stop)),
        Duty("a look for a hang", lambda *_: find_hang(hangs, registry)),
        Duty("news from outside the job", lambda _, stop: find_other_nodes_wish(nodes, stop)),
        Duty("a look at what other terminals ask", control.tick),
        Duty(SAFETY_FEATURE, partial(make_safety_saves, safety)),
        Duty(FLUSHING, lambda *_: manager.flusher.tick()),
        Duty("a look at the loop's end", lambda *_: ours.tick()),
        Duty(
            "a look at the loads",
            lambda now_s, _: loads.tick(now_s, uses.collective_timeout_s),
            outlasts_job=True,
        ),
        Duty(
            "the journal's upkeep",
            lambda _, stop: journal.beat(is_stopping=bool(stop.signal or mailbox.is_stop_wanted())),
            outlasts_job=True,
        ),
    ]
    if time_limit:

        def could_go_on() -> bool:
            has_saves = bool(history.saves or checkpoint_dir)
            return has_saves and settings.requeue and not history.passive_reason

        clock = TimeMonitor(
            time_limit,
            registry,
            watchdog,
            emergency_save,
            safety,
            hints.trains_repeatedly,
            could_go_on,
        )
        duties.append(Duty("a look at Slurm's time limit", clock.tick))
    return Attempt(
        server=Server(runtime.folder / SOCKET_NAME),
        tree=tree,
        registry=registry,
        router=router,
        nodes=nodes,
        signals=JobSignals(signals, tree, registry, history, oom_evidence.oom_killer),
        emergency_save=emergency_save,
        post_mortem=PostMortem(
            history,
            containment,
            tree,
            registry,
            oom_evidence,
            timeline,
            gauge.last,
            runtime.folder,
            reported,
            settings.retry_on,
        ),
        duties=duties,
        check_success=after_success,
        at_loop_save=memory.forecast,
        tick_every_s=watchdog.sample_every_s,
        grace_period_s=settings.grace_period,
        say=say,
    )
