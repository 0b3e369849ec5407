"""Finds the places at which a hand-written loop is saved: the top of its body, and its end."""

import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from safelaunch.agent.features import Feature, best_effort, say_going_on_without
from safelaunch.agent.frameworks.loop import code
from safelaunch.agent.frameworks.loop.keeper import Keeper
from safelaunch.agent.frameworks.loop.length import Length
from safelaunch.agent.frameworks.loop.roots import Roots
from safelaunch.agent.frameworks.loop.route import Route, route_of, stack_from
from safelaunch.agent.frameworks.loop.training import Names, Training
from safelaunch.agent.frameworks.loop.watch import Frames, Watch, seen
from safelaunch.agent.link import link
from safelaunch.agent.state.source import Line
from safelaunch.protocol import Phase
from safelaunch.protocol.emergency import EmergencyPlan
from safelaunch.protocol.loops import LoopEnds

_MOST_STEPS_OUTSIDE_A_LOOP = 2  # a script may take one to warm up
_MOST_ROUTES = 256


class Driver:
    def __init__(self, keeper: Keeper) -> None:
        self.route: Route | None = None  # of the step that is under way
        self._keeper = keeper
        self._routes: dict[tuple[int, ...], tuple[Route | None, list[types.CodeType]]] = {}
        self._training: list[Line] | None = None
        self._steps_at: set[Line] = set()
        self._steps = 0
        self._may_train_again: bool | None = None
        self._watch: Watch | None = None
        self._length: Length | None = None
        self._is_resumed = False

    def _route_of(self, stack: Frames) -> Route | None:
        key = (*[id(frame.f_code) for frame in stack], *[frame.f_lasti for frame in stack])
        if key not in self._routes:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            codes = [frame.f_code for frame in stack]  # so that their ids stay theirs
            self._routes[key] = None, codes
            with best_effort(Feature.LOOP_CHECKPOINTS):
                self._routes[key] = route_of(stack), codes
        return self._routes[key][0]

    def is_replayed(self, route: Route | None) -> bool:
        """Whether this step is on the way to a checkpoint's position, and so counts for nothing."""
        resumption, pending = self._keeper.resumption, self._keeper.pending
        if not (resumption and pending):
            return False
        return route is None or (resumption.is_replaying and route.step_line in pending.steps_at)

    def before_step(self, optimizer: Any) -> bool:
        """Whether another training has begun."""
        stack, keeper = stack_from(sys._getframe(1)), self._keeper
        self.route = route = self._route_of(stack)
        if route is None:
            keeper.count_loopless_step()
            if keeper.loopless_steps == _MOST_STEPS_OUTSIDE_A_LOOP + 1 and not self._training:
                keeper.give_up("it steps in no `for` or `while` statement of a source file")
        if route is None or self.is_replayed(route):
            return False
        outermost = stack[route.calls[route.outermost].depth]
        is_new = route.training != self._training or outermost.f_trace is None
        if is_new:
            self._begin(route, stack)
        keeper.latest_optimizer = weakref.ref(optimizer)
        self._steps_at.add(route.step_line)
        return is_new

    def _begin(self, route: Route, stack: Frames) -> None:
        keeper, is_again = self._keeper, route.training == self._training
        number = keeper.count_training()
        self.take_up(route.training, stack[route.calls[route.outermost].depth], [])
        keeper.training = None
        if is_again:
            keeper.give_up("it is begun again by a library's code, which we cannot resume into")
            return
        with best_effort(Feature.LOOP_CHECKPOINTS):
            keeper.take_up(Training(number, self._roots(route, self._frames(route, stack))))
        if keeper.training is None:
            keeper.give_up(None)

    def take_up(
        self, training: list[Line], outermost: types.FrameType, steps_at: list[Line]
    ) -> None:
        self._stop_watching()
        self._training, self._steps_at = training, set(steps_at)
        self._steps, self._may_train_again = 0, None
        self._length, self._is_resumed = None, bool(steps_at)
        if outermost.f_trace is None:
            outermost.f_trace = seen

    @staticmethod
    def _frames(route: Route, stack: Frames) -> Frames:
        return [stack[call.depth] for call in route.calls]

    def _roots(
        self, route: Route, frames: Frames, assigned: Any = (), is_end: bool = False
    ) -> Roots:
        roots = self._keeper.roots()
        for call, frame in zip(route.calls, frames, strict=False):
            roots.add_call(frame, () if is_end else call.loops, assigned)
        return roots

    def after_step(self, step: int) -> None:
        """One that counts. By now a plan to save has been made, if there is to be one."""
        route, keeper = self.route, self._keeper
        if route is None or (training := keeper.training) is None:
            return
        self._steps += 1
        if self._steps <= 2:
            with best_effort(Feature.LOOP_CHECKPOINTS):
                if self._steps == 1:
                    self._may_train_again = code.may_train_again(route, training.functions)
                else:
                    stack = stack_from(sys._getframe())
                    training.note_lengths(self._roots(route, self._frames(route, stack)))
        if self._length or self._steps == 1:
            self._expect_end(route, training, step)
        if keeper.wants_to_save or self._may_train_again:
            self._stop_watching()
            if not (keeper.plan or sys.gettrace() is None):  # we would disturb a debugger
                keeper.safety_boundary = 0
            else:
                at_top = partial(self._at_top, route) if keeper.wants_to_save else None
                watch = Watch(route, at_top, lambda *place: self._at_end(route, *place))
                self._watch = watch.start(stack_from(sys._getframe()))

    def _expect_end(self, route: Route, training: Training, step: int) -> None:
        length, self._length = self._length, None  # a failure is not repeated
        with best_effort(Feature.LOOP_LENGTH):
            if length is None:
                outermost = self._frames(route, stack_from(sys._getframe()))[route.outermost]
                length = Length(route, outermost, training.number == 0)
            self._keeper.expect_end(length.last_step(step, not self._is_resumed))
            self._length = length

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.stop()

    def _look(
        self, route: Route, frames: Frames, is_end: bool
    ) -> Callable[[], tuple[Roots, Names]]:
        def look() -> tuple[Roots, Names]:
            assert self._keeper.training
            assigned = code.assigned_by(route, self._keeper.training.functions)
            names = Names(assigned, code.offsets_in(route))
            return self._roots(route, frames, assigned, is_end), names

        return look

    def _at_top(self, route: Route, frames: Frames) -> None:
        if not self._keeper.wants_to_save:  # it has been given up since the step
            return
        position = self._keeper.position(
            stack=route.lines, packages=list(route.packages), steps_at=sorted(self._steps_at)
        )
        self._keeper.carry_out_plan(position, self._look(route, frames, is_end=False))

    def _at_end(self, route: Route, frames: Frames, returns_at: Line | None) -> None:
        keeper = self._keeper
        if not (self._may_train_again and keeper.training):
            link.enter(Phase.FINAL)
            return
        plan = link.ask(
            LoopEnds(keeper.training.number, keeper.training.state_bytes), EmergencyPlan
        )
        if plan and plan.folder:
            position = keeper.position(
                stack=route.training,
                packages=list(route.packages),
                is_end=True,
                returns_at=returns_at,
            )
            if problem := keeper.save(plan, position, self._look(route, frames, is_end=True)):
                say_going_on_without("a checkpoint of this training's end", problem)
