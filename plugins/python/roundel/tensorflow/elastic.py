"""Elastic training for TensorFlow."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import tensorflow as tf

from roundel.common._elastic.run import run
from roundel.common._elastic.state import Contents
from roundel.common._keras._types import VariableSource
from roundel.common._keras.elastic import VariableState, with_own_optimizer
from roundel.common._keras.fit.hook import hook_fit
from roundel.common._mirroring.guard import step_counts
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._optim.fit import BACKEND
from roundel.tensorflow._random.generators import generators_in
from roundel.tensorflow._types import Optimizer
from roundel.tensorflow.sparse._elastic import tables_of

if TYPE_CHECKING:
    from keras import Model

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class _State(VariableState):
    """Adds TensorFlow's random generators, which each rank saves for itself."""

    def _attributes(self) -> dict[str, object]:
        every = super()._attributes()
        return {
            n: value for n, value in every.items() if not isinstance(value, tf.random.Generator)
        }

    def _contents(self) -> Contents:
        contents, generators = super()._contents(), generators_in(super()._attributes())
        return contents._replace(per_rank={**contents.per_rank, **generators})


class TensorFlowState(_State):
    """The elastic state of a TensorFlow program.

    Variables, modules and optimizers are restored in place. Other attributes are replaced by
    copies.

    Args:
        variables: The variables to save. In a v1 graph the default is the global variables.
        session: In a v1 graph, the session. The default one is used if it is None.
        **kwargs: Further attributes, such as a model, an optimizer or `epoch=0`.

    Raises:
        ValueError: A name is reserved, or a v1 graph has no session.
    """

    def __init__(
        self,
        variables: VariableSource | None = None,
        session: tf.compat.v1.Session | None = None,
        **kwargs: object,
    ) -> None:
        if in_v1_graph():
            variables = tf.compat.v1.global_variables() if variables is None else variables
            session = session or tf.compat.v1.get_default_session()
            if session is None:
                raise ValueError("in a v1 graph, a state needs a session")
        super().__init__(session, tables_of, variables=variables, **kwargs)

    def save(self) -> None:
        """Saves the state. Inside `run` in an elastic job, all ranks must call it.

        Raises:
            ValueError: An optimizer has stepped, but the state holds no variables.
        """
        attributes = self._attributes()
        is_empty = attributes["variables"] is None and self._contents().values == list(attributes)
        if is_empty and any(n > self._steps_before.get(key, 0) for key, n in step_counts().items()):
            raise ValueError(
                "this state holds no variables, so a reset would lose what has been trained: give "
                "it `variables` or a model, or `variables=[]` if something else saves them"
            )
        super().save()


class TensorFlowKerasState(_State):
    """The elastic state of a Keras model on TensorFlow.

    Args:
        model: The model. It must be built.
        optimizer: Without it, the state takes the model's.
        backend: In a v1 graph, the Keras back end whose session to use.
        **kwargs: Further attributes, such as `epoch=0`.

    Raises:
        ValueError: A name is reserved, or a value hides an object that must be restored in place.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        backend: ModuleType | None = None,
        **kwargs: object,
    ) -> None:
        hook_fit("tensorflow", BACKEND)
        session = (backend or tf.compat.v1.keras.backend).get_session() if in_v1_graph() else None
        super().__init__(session, tables_of, **with_own_optimizer(model, optimizer), **kwargs)
