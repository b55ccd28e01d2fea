"""Has `tf.clip_by_*` act on the totals, where a program clips before its optimizer reduces.

Each result remembers its call. An optimizer that is given exactly those results reduces the call's
inputs, and repeats the call. What is made of the results, such as a sum over examples, stays local.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _native
from roundel.common._horovod import is_horovod_script
from roundel.common._lists import at, put
from roundel.common._policy import Policy
from roundel.common._process_sets import members_of
from roundel.common._types import Function
from roundel.common._variables import name_of
from roundel.tensorflow._compat import wrap_in_place
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._graph.control_flow import choose, in_v1_graph, refuse
from roundel.tensorflow._graph.marks import check_at_each_call, follow_through_calls
from roundel.tensorflow._graph.origins import (
    LOCAL,
    origin_of,
    tagged_tensor_of,
    tracking_optimizers,
)
from roundel.tensorflow._ops.checksums import are_equal
from roundel.tensorflow._optim.gradients import reduce_gradients
from roundel.tensorflow._types import Gradient, Gradients, Tensor, Variable

_MARK = "_roundel_clipped"
_REFUSED = (
    "These gradients were clipped before they were reduced, and Roundel cannot clip their totals "
    "instead, since {}. Take them from a DistributedGradientTape, or give the optimizer clipnorm, "
    "global_clipnorm or clipvalue. The variables:"
)
_APART = _REFUSED.format("the ranks clip differently, as with a use_norm of their own")
_IN_PART = _REFUSED.format("they were clipped together with others that it is not to reduce here")
_ELSEWHERE = _REFUSED.format("a tf.function holds only one of the clipping and the update")


class _ClipCall(NamedTuple):
    inputs: Gradients
    repeat: Callable[[Gradients], Gradients]


def _remembering(clip: Function, first: str) -> Function:
    takes_list = first == "t_list"

    @functools.wraps(clip)
    def remembering(*args: Any, **kwargs: Any) -> object:
        if not (args or first in kwargs) or (tf.executing_eagerly() and not tracking_optimizers):
            return clip(*args, **kwargs)
        given, *rest = args or [kwargs.pop(first)]
        result = clip(given, *rest, **kwargs)

        def repeat(totals: Gradients) -> Gradients:
            again = clip(totals if takes_list else totals[0], *rest, **kwargs)
            return list(again[0]) if takes_list else [again]

        inputs, outputs = (given, result[0]) if takes_list else ([given], [result])
        # A variable that adds up gradients may be cleared before the update.
        call = _ClipCall(
            [tf.convert_to_tensor(x) if hasattr(x, "assign") else x for x in inputs], repeat
        )
        for index, output in enumerate(outputs):
            if isinstance(output, tf.Tensor | tf.IndexedSlices):
                output._roundel_clip = call, index
                # A tf.function call loses `_roundel_clip`, so also set `_MARK`, which survives it.
                setattr(tagged_tensor_of(output), _MARK, True)
        return result

    return remembering


for _name, _first in [("value", "t"), ("norm", "t"), ("global_norm", "t_list")]:
    wrap_in_place(getattr(tf, f"clip_by_{_name}"), functools.partial(_remembering, first=_first))


follow_through_calls(_MARK)


def _refuse_if_clipped(name: str, tensor: Tensor) -> None:
    """Raises if a local gradient was clipped on the other side of a tf.function's edge."""
    if hasattr(tensor, _MARK) and LOCAL in origin_of(tensor):
        raise ValueError(f"{_ELSEWHERE} {name}")


def is_clipped_locally(gradient: Gradient | None, variable: Variable, policy: Policy) -> bool:
    """Whether the gradient is the result of clipping one that had not been reduced."""
    clip, index = getattr(gradient, "_roundel_clip", (None, 0))
    if clip is None and not is_horovod_script():
        check = functools.partial(_refuse_if_clipped, name_of(variable))
        check_at_each_call(tagged_tensor_of(gradient), _MARK, check)
    return clip is not None and policy.ranks not in origin_of(clip.inputs[index])


def _clips_of(
    gradients: Sequence[Gradient | None], variables: Sequence[Variable], policy: Policy
) -> list[tuple[_ClipCall, list[int]]]:
    """Returns the calls that clipped unreduced gradients, each with its results' positions."""
    found: dict[int, tuple[_ClipCall, dict[int, int]]] = {}
    for position, gradient in enumerate(gradients):
        if gradient is not None and is_clipped_locally(gradient, variables[position], policy):
            clip, index = gradient._roundel_clip
            found.setdefault(id(clip), (clip, {}))[1][index] = position
    clips = []
    for clip, places in found.values():
        # Another rank may have a gradient where this one has None.
        start = min(places.values()) - min(places)
        gaps = {i - start: i for i, gradient in enumerate(gradients) if gradient is None}
        places = gaps | places
        if all(x is None or index in places for index, x in enumerate(clip.inputs)):
            order = [places[index] for index in range(len(clip.inputs)) if index in places]
            inputs = [x for index, x in enumerate(clip.inputs) if index in places]
            clips.append((clip._replace(inputs=inputs), order))
        elif not is_horovod_script():
            theirs = [variables[i] for i in places.values() if gradients[i] is not None]
            if in_v1_graph():  # A Session would not run the op.
                raise ValueError(f"{_IN_PART} {list(map(name_of, theirs))}")
            # A tf.function skips this error if its arguments are already reduced.
            refuse(True, _IN_PART, theirs)
    return clips


def _clipped_totals(
    gradients: Sequence[Gradient | None],
    variables: Sequence[Variable],
    clips: list[tuple[_ClipCall, list[int]]],
    policy: Policy,
) -> Gradients:
    if not clips:
        return reduce_gradients(gradients, variables, policy)
    inputs = list(gradients)
    for clip, places in clips:
        put(inputs, places, clip.inputs)
    totals = _clipped_totals(inputs, variables, _clips_of(inputs, variables, policy), policy)
    for clip, places in clips:
        put(totals, places, clip.repeat(at(places, totals)))
    return totals


def reduce_then_clip(gradients: Gradients, variables: list[Variable], policy: Policy) -> Gradients:
    """`reduce_gradients`, for gradients that the program may have clipped."""
    clips = _clips_of(gradients, variables, policy)
    is_clipped = bool(clips)
    if tf.executing_eagerly():  # Eagerly, some ranks may clip and others not.
        with as_op_errors():
            members = members_of(policy.ranks)
            is_clipped = any(_native.maxima([len(clips)], "roundel.clipped", members))
    totals = _clipped_totals(gradients, variables, clips, policy)
    if not is_clipped:
        return totals
    present = [index for index, total in enumerate(totals) if total is not None]
    agree = are_equal(at(present, totals), policy.ranks)
    if is_horovod_script():
        as_horovod = functools.partial(reduce_gradients, gradients, variables, policy)
        return choose(tf.reduce_all(agree), lambda: totals, as_horovod)
    with tf.control_dependencies([refuse(~agree, _APART, at(present, variables))]):
        return [None if total is None else tf.identity(total) for total in totals]
