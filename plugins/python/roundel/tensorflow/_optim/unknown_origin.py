"""Refuses to sum a gradient of unknown origin that the program may have summed itself."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from roundel.common._keras.variables import is_of_table
from roundel.common._policy import Policy
from roundel.common._process_sets import Ranks
from roundel.common._totals import REMEDY, ReducedSizes
from roundel.common._variables import key_of, name_of
from roundel.tensorflow._graph.call_hooks import function_graph
from roundel.tensorflow._graph.origins import (
    FOREIGN,
    LOCAL,
    Origin,
    Sizes,
    origin_of,
    size_of,
    summing_optimizers,
    when_known,
)
from roundel.tensorflow._graph.reads import report_reads
from roundel.tensorflow._graph.run_hooks import at_each_run
from roundel.tensorflow._graph.sessions import fed_tensors
from roundel.tensorflow._optim.reduce_once import is_kept_local
from roundel.tensorflow._types import Gradient, Variable

_UNKNOWN = (
    "Roundel cannot tell whether the gradient of {!r} has been summed: it or a term of it is of "
    "unknown origin, as after NumPy, and the program has allreduced a tensor that may hold it. "
    f"{REMEDY}"
)


class UnknownOriginCheck:
    """Checks the gradients of one optimizer that sums. It acts on each run, not on a trace."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._reduced = ReducedSizes()
        self._largest = 0.0
        self._given_totals: set[int] = set()
        """The variables that have been stepped with a total, which the program may have kept."""
        summing_optimizers.add(self)
        # Without this, a variable's value would seem to come from outside TensorFlow.
        report_reads(self)

    def note(self, sizes: Sizes, ranks: Ranks) -> None:
        if ranks == self._policy.ranks:
            for size, is_gradient in sizes:
                self._reduced.note(size, is_gradient)

    def has_room_for(self, size: float) -> bool:
        """Whether the program has ever reduced so many elements."""
        return size <= self._reduced.all_time

    def before_step(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> None:
        due = {
            (key_of(variable), size_of(variable), name_of(variable)): origin_of(gradient)
            for gradient, variable in zip(gradients, variables, strict=True)
            if gradient is not None
            and not (is_of_table(variable) or is_kept_local(variable, self._policy))
        }
        self._largest = max([self._largest, *(size for _, size, _ in due)])

        def check_each_run(origins: list[Origin]) -> None:
            graph = None if tf.executing_eagerly() else function_graph()
            known = dict(zip(due, origins, strict=True))
            at_each_run("before", functools.partial(self._check, known, graph))

        when_known(list(due.values()), check_each_run)

    def _check(self, origins: dict[tuple[int, float, str], Origin], graph: tf.Graph | None) -> None:
        # A Session may be fed anything in the place of a local gradient.
        is_replaced = any(LOCAL in origin_of(tensor) for tensor in fed_tensors(graph))
        for (key, size, name), origin in origins.items():
            # For a one-element gradient, a literal such as an epsilon looks like an added reduced
            # gradient. Larger variables would get reduced gradients too, so rely on those.
            has_term = FOREIGN in origin and (size > 1 or self._largest == 1)
            is_foreign = has_term and self._policy.ranks not in origin
            is_unknown = origin <= {FOREIGN} or is_foreign or (is_replaced and LOCAL in origin)
            is_fresh = is_unknown and key not in self._reduced.stepped
            is_kept = is_unknown and key in self._given_totals
            if is_kept or (is_fresh and self._reduced.may_hold(size, self._largest)):
                raise ValueError(_UNKNOWN.format(name))
            if self._policy.ranks in origin:
                self._given_totals.add(key)
        self._reduced.stepped.update(key for key, _, _ in origins)
