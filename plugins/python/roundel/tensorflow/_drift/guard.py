"""The guard against drift, for variables whose gradients a tape or an optimizer reduces.

Each reduction counts as a step. The guard runs in Python, between the calls of a traced function.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import tensorflow as tf

from roundel import _native
from roundel.common._keras.local import ids_of
from roundel.common._mirroring import hyperparameters
from roundel.common._mirroring.guard import Guard
from roundel.common._process_sets import Ranks, members_of
from roundel.common._types import Capsule
from roundel.common._variables import anchor_of, key_of, name_of
from roundel.tensorflow._compat import eager_mode, in_save_context, is_eager_tensor, stop_recording
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._drift.frozen import FrozenVariables
from roundel.tensorflow._drift.hyperparameters import (
    Digest,
    distinct,
    hyperparameters_by_name,
    value_of,
)
from roundel.tensorflow._drift.shared_state import of_local_layers, shared_state
from roundel.tensorflow._drift.variables import (
    is_guardable,
    statistics_beside,
    unwrapped,
)
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.call_hooks import note_on
from roundel.tensorflow._graph.control_flow import hidden_variable, in_v1_graph
from roundel.tensorflow._graph.reads import follow_reads, handles_behind, variables_for
from roundel.tensorflow._graph.run_hooks import at_each_run, count_runs
from roundel.tensorflow._graph.sessions import session_of
from roundel.tensorflow._graph.writes import last_write, now
from roundel.tensorflow._ops.loader import on_cpu
from roundel.tensorflow._types import Gradient, Optimizer, Tensor, Variable
from roundel.tensorflow._xla.ffi import is_compiling

T = TypeVar("T")

_NAME = "roundel.guard"
_LONGEST_WAIT = 256
"""If the ranks differ and no update follows within this many reductions, the guard raises."""
_FIRST_CALL_STEPS = 8
"""A function's first call with fewer steps is not checked, since a broadcast may follow it."""
_FOLLOWED_STEPS = 8
"""The guard traces which variables the gradients depend on for at most this many steps."""


class _StepRecord(NamedTuple):
    optimizer: Optimizer
    keys: set[int]
    time: int


class VariableGuard(Guard[Variable]):
    """Guards the variables that some ranks train together. Those variables keep it alive."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.digest = Digest()
        """A digest that is sent together with the step's gradients."""
        self._tag: tf.Variable | None = None
        self._forget()

    def _forget(self) -> None:
        self._variables: dict[int, Variable] = {}
        self._local: dict[int, Variable] = {}
        self._known_optimizers: list[Optimizer] = []
        self._updates: dict[int, _StepRecord] = {}
        """Each optimizer's last update, keyed by its first variable."""
        self._reduced: set[frozenset[int]] = set()
        """The variables that have been stepped since the last check."""
        self._checked: set[frozenset[int]] = set()
        self._passes: dict[frozenset[int], int] = {}
        self._unapplied: set[int] = set()
        self._differs_since: int | None = None
        """The step at which a check first found different weights. The next update checks again."""
        self._used: dict[int, Tensor] | None = {}
        """The handles that gradients have depended on. None once they have been compared."""
        self._frozen = FrozenVariables(self.ranks)
        self._began = now()
        self._is_due = self._has_updated = False

    def adopt(self, variables: Sequence[Variable], optimizers: Sequence[Optimizer] = ()) -> None:
        """Adds variables and optimizers to those that a join copies."""
        self._known_optimizers = list(optimizers) or self._known_optimizers
        for variable in variables:
            if (key := key_of(variable)) not in self._variables:
                self._variables[key] = variable
                # Store the strong reference on the variable. On the handle, the garbage collector
                # could not detect the reference cycle.
                vars(unwrapped(variable))[f"_roundel_guard{self.ranks}"] = self
                note_on(anchor_of(variable), "_roundel_guards", {})[self.ranks] = weakref.ref(self)

    def leave_out(self, local: Sequence[Variable]) -> None:
        self._local.update((key_of(variable), variable) for variable in local)

    def note_copy(self) -> None:
        """Forgets the last updates after a broadcast, since ranks may have replaced their
        optimizers."""
        self._known_optimizers, self._updates = self._optimizers() or self._known_optimizers, {}

    def restart(self) -> None:
        super().restart()
        self._forget()

    # What tapes and optimizers call, eagerly or while they are traced.

    def before_pass(self) -> None:
        at_each_run("before", self._prepare)

    def tag(self) -> list[Tensor]:
        """An empty tensor whose shape holds the digest, which the engine then compares."""
        if is_compiling() or in_v1_graph() or in_save_context():
            return []
        if self._tag is None:
            with on_cpu():
                self._tag = hidden_variable(lambda: tf.zeros([0, self.digest.value]), [0, None])
        at_each_run("mismatch", self.compare_hyperparameters)
        return [self._tag.read_value()]

    def after_pass(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable], passes: int
    ) -> None:
        """Counts one backward pass. A step has `passes` of them."""
        keys = frozenset(map(key_of, variables))
        count_runs(functools.partial(self._count, list(gradients), keys, passes))

    def after_update(self, optimizer: Optimizer, variables: Sequence[Variable]) -> None:
        keys = list(map(key_of, variables))
        at_each_run("after", functools.partial(self._note_update, optimizer, keys[0], {*keys}))

    # What happens at each run.

    def _prepare(self) -> None:
        if not self.steps:
            self._began = now()
        elif not self._has_updated:
            self._look_for_update()
        has_changed = self.digest.update([update.optimizer for update in self._updates.values()])
        if has_changed and self._tag is not None:
            self._tag.assign(tf.zeros([0, self.digest.value]))

    def _look_for_update(self) -> None:
        writes = map(last_write, map(anchor_of, self._variables.values()))
        self._has_updated = bool(self._updates) or max(writes, default=0) > self._began

    def _count(
        self, gradients: list[Gradient | None], keys: frozenset[int], passes: int, runs: int
    ) -> None:
        if self._used is not None and self.steps < _FOLLOWED_STEPS:
            self._used.update((id(handle), handle) for handle in handles_behind(gradients))
            follow_reads(self, self.steps + runs < _FOLLOWED_STEPS)
        steps, self._passes[keys] = divmod(self._passes.get(keys, 0) + runs, passes)
        if not steps:
            return
        self._reduced.add(keys)
        self._unapplied |= keys
        self._is_due |= self.is_check_due(steps)
        self.steps += steps
        if self.steps >= _FIRST_CALL_STEPS and not self._has_updated:
            self._look_for_update()
        # Horovod's scripts broadcast after their first step, so the first check is in the second.
        if self._is_due and self._has_updated:
            self._is_due, used = False, self._stop_following()
            # Steps do not compare hyperparameters under XLA, or those that are on a GPU.
            self.compare_hyperparameters(0)
            self._check_before_update()
            with as_op_errors():
                if used is None:
                    self._frozen.compare_again(self._checksum)
                else:
                    self._frozen.compare(self._frozen_among(used), self._checksum)
        if self._differs_since is not None and self.steps > self._differs_since + _LONGEST_WAIT:
            self.check()

    def _check_before_update(self) -> None:
        """Checks now, but leaves a failure to be confirmed after the next update.

        Methods such as SAM run a tape at weights that each rank has moved and will restore.
        """
        since = self._differs_since or self.steps
        try:
            self.check()
        except tf.errors.FailedPreconditionError:
            if not (self._updates or self._known_optimizers):
                raise
            self._differs_since, self._has_raised = since, False

    def _frozen_among(self, used: dict[int, Tensor]) -> list[tf.Variable]:
        """The variables of these handles that the first steps have not written."""
        keys = used.keys() - self._local.keys() - frozenset().union(*self._passes)
        unwritten = variables_for([used[k] for k in keys if last_write(used[k]) < self._began])
        own = ids_of(of_local_layers(unwritten, list(map(unwrapped, self._local.values()))))
        shared = [v for v in unwritten if is_guardable(v) and key_of(v) not in own]
        # A variable that is mirrored in another process set may differ among this guard's ranks.
        return [v for v in shared if find_guards(v).keys() <= {self.ranks}]

    def _checksum(self, variable: tf.Variable) -> int:
        try:
            return _native.checksum(self.read(variable))
        except tf.errors.FailedPreconditionError:  # A Session has not initialised it yet.
            return 0

    def _stop_following(self) -> dict[int, Tensor] | None:
        used, self._used = self._used, None
        follow_reads(self, False)
        return used

    def _note_update(self, optimizer: Optimizer, first: int, keys: set[int]) -> None:
        """Records an update. One that follows no reduction counts as an ordinary write."""
        if self._unapplied.isdisjoint(keys):
            for other, update in self._updates.items():
                self._updates[other] = update._replace(keys=update.keys - keys)
        else:
            self._unapplied -= keys
            self._updates[first] = _StepRecord(optimizer, keys, now())
            if self._differs_since is not None:
                # This is the first chance to compare the hyperparameters since a broadcast.
                self.compare_hyperparameters(0)
                self.check()

    def _optimizers(self) -> list[Optimizer]:
        """Returns the optimizers that have applied reduced gradients."""
        return distinct(update.optimizer for update in self._updates.values())

    def compare_hyperparameters(self, steps_ahead: int = 1) -> None:
        """Compares the hyperparameters across ranks.

        It repairs a difference that rounding explains, and raises on all ranks for any other.
        """
        held = hyperparameters_by_name(self._optimizers())
        values = {n: v for n, h in held.items() if (v := value_of(h, True)) is not None}
        # If this comparison raises, the check at exit must not report a second error.
        had_raised, self._has_raised = self._has_raised, True
        with as_op_errors():
            repaired = hyperparameters.reconcile(values, self.ranks, self.steps + steps_ahead)
        self._has_raised = had_raised
        for name, value in repaired.items():
            if hasattr(variable := held[name], "assign"):
                variable.assign(value)

    def check(self) -> None:
        self._differs_since = None
        self._checked, self._reduced = self._reduced or self._checked, set()
        with as_op_errors():
            super().check()

    # What Guard needs.

    def parameters(self) -> list[tuple[str, Variable]]:
        keys = frozenset().union(*(self._reduced or self._checked)) - self._local.keys()
        shared = [variable for key, variable in self._variables.items() if key in keys]
        return [(f"{name_of(v)} (#{index})", v) for index, v in enumerate(shared)]

    def read(self, parameter: Variable) -> Capsule:
        """Reads without touching any graph or tape, since the garbage collector may call it in a
        trace."""
        session, variable = session_of(parameter), unwrapped(parameter)
        array = None if session is None else session.run(variable)
        with eager_mode(), stop_recording():
            if array is not None:
                return to_capsule(array)
            return to_capsule(
                tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            )

    def write(self, parameter: Variable, values: Capsule) -> None:
        with eager_mode():
            value = from_capsule(values)
        if (session := session_of(parameter)) is None:
            parameter.assign(value)
        else:  # This adds no op to a graph that may be final.
            session.run(parameter.initializer, {parameter.initializer.inputs[1]: value.numpy()})

    def unwritten(self) -> Iterator[tuple[int, str, Variable]]:
        for position, (label, variable) in enumerate(self.parameters()):
            times = [u.time for u in self._updates.values() if key_of(variable) in u.keys]
            if last_write(anchor_of(variable)) < max(times, default=0):
                yield position, label, variable

    def keep_for_exit(self) -> None:
        """Records the parameters for the exit check, or keeps the record of a closed Session."""
        if all(is_eager_tensor(anchor_of(v)) or session_of(v) for _, v in self.parameters()):
            super().keep_for_exit()

    def keep_from_session(self) -> None:
        # A Session that was reset, or has lost its worker, must still close.
        with contextlib.suppress(tf.errors.OpError):
            if _native.is_initialized():
                self.keep_for_exit()

    def copy_from(self, root: int) -> None:
        stepped = {id(optimizer): optimizer for optimizer in self._optimizers()}
        known = {id(optimizer): optimizer for optimizer in self._known_optimizers}
        self._known_optimizers, self._updates = list((known | stepped).values()), {}

        flags = [id(optimizer) in stepped for optimizer in self._known_optimizers]
        optimizers = self._in_common(self._known_optimizers, flags)
        # The program may update frozen ones between steps, as it does a target network.
        shared = ids_of(self._frozen.alive()).union(*self._passes) - self._local.keys()
        common = self._in_common(
            list(self._variables.values()), [key in shared for key in self._variables]
        )
        own = [v for v, is_shared in common if v.trainable and not is_shared]
        beside = statistics_beside([v for v, is_shared in common if is_shared])
        statistics = [variable for variable in beside if not find_guards(variable)]
        common += self._in_common(statistics, [False] * len(statistics))
        state = shared_state(
            [v for v, _ in common], [*own, *self._local.values()], optimizers, self.ranks
        )
        for variable in filter(is_guardable, state):
            self._copy(variable, root)
        self._stop_following()
        self._reduced, self._checked = set(), set()
        self._is_due, self._has_updated, self._differs_since = False, True, None

    def _in_common(self, items: list[T], flags: list[bool]) -> list[tuple[T, int]]:
        """Returns the items that all ranks have, each with whether any rank has flagged it."""
        members = members_of(self.ranks)
        count = -_native.maxima([-len(items)], _NAME, members)[0]
        anywhere = _native.maxima([*map(int, flags[:count]), 0], _NAME, members)[:count]
        return list(zip(items, anywhere, strict=False))

    def _copy(self, variable: Variable, root: int) -> None:
        values, members = _native.clone(self.read(variable)), members_of(self.ranks)
        _native.synchronize(_native.broadcast(values, None, _NAME, members, (), None, root))
        if _native.rank() != root:
            self.write(variable, values)


def find_guards(variable: Variable) -> dict[Ranks, VariableGuard]:
    references = getattr(anchor_of(variable), "_roundel_guards", {})
    return {ranks: guard for ranks, known in references.items() if (guard := known()) is not None}
