"""Elastic training for TensorFlow."""

import warnings
from typing import Any

import tensorflow as tf

from roundel.common._elastic.run import run
from roundel.common._keras.elastic import VariableState, with_own_optimizer
from roundel.tensorflow._flow import in_v1_graph
from roundel.tensorflow.sparse._elastic import tables_of

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(VariableState):
    """In a v1 graph, the defaults are the global variables and the default session."""

    def __init__(self, variables: Any = None, session: Any = None, **kwargs: Any) -> None:
        if in_v1_graph():
            variables = tf.compat.v1.global_variables() if variables is None else variables
            session = session or tf.compat.v1.get_default_session()
            if session is None:
                raise ValueError("in a v1 graph, a state needs a session")
        super().__init__(session, tables_of, variables=variables, **kwargs)
        if variables is None and self._contents().values == self._names:
            warnings.warn(
                "this state holds no variables, so no weights are saved: outside a v1 graph, give "
                "it `variables` or a model",
                RuntimeWarning,
                stacklevel=2,
            )


class TensorFlowKerasState(VariableState):
    """Without `optimizer` it takes the model's. In a v1 graph, `backend` gives the session."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        session = (backend or tf.compat.v1.keras.backend).get_session() if in_v1_graph() else None
        super().__init__(session, tables_of, **with_own_optimizer(model, optimizer), **kwargs)
