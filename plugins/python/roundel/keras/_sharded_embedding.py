"""An embedding layer whose table is sharded over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from roundel.keras._backends.active import backend, keras

if TYPE_CHECKING:
    import tensorflow as tf

    from roundel.tensorflow.sparse._tables import TableInitializer

_TABLE_OPTIONS = (
    "placement", "seed", "optimizer", "padding_id", "admit_after", "capacity", "eviction",
    "expire_after",
)  # fmt: skip


class ShardedEmbedding(keras.layers.Layer):
    """An embedding layer whose table is sharded over the ranks. All ranks must call it.

    Args:
        input_dim: The number of rows, or None for a dynamic table, which takes any integer or
            string as a key.
        output_dim: The width of a row.
        embeddings_initializer: A number, one of `roundel.sparse`, or Keras's equivalent.
        combiner: "sum", "mean" or "sqrtn", to pool each row of ids.
        mask_zero: Whether to mask the id 0, or the empty string. With a `combiner` it counts in no
            bag.
        **kwargs: The arguments of a layer, whose `dtype` may be "bfloat16" or "float16" to store
            the rows so; `weights`, with all rows; and a table's `placement`, `seed`, `optimizer`,
            `padding_id`, `admit_after`, `capacity`, `eviction` and `expire_after`.

    Raises:
        NotImplementedError: Keras's back end is not TensorFlow.
        ValueError: An argument is invalid.
    """

    def __init__(
        self,
        input_dim: int | None,
        output_dim: int,
        embeddings_initializer: TableInitializer = "uniform",
        *,
        combiner: str | None = None,
        mask_zero: bool = False,
        **kwargs: object,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise NotImplementedError(
                "ShardedEmbedding needs Keras's TensorFlow back end; for PyTorch see "
                "roundel.torch.sparse"
            )
        for name in ("embeddings_regularizer", "embeddings_constraint"):
            if kwargs.pop(name, None) is not None:
                raise ValueError(
                    f"a sharded table cannot have an {name}: use activity_regularizer, which "
                    "penalises the rows that lookups give, or a fused AdamW"
                )
        options = {key: kwargs.pop(key) for key in _TABLE_OPTIONS if key in kwargs}
        rows, is_trainable = kwargs.pop("weights", None), kwargs.pop("trainable", True)
        super().__init__(**{"autocast": False, **kwargs})
        self.input_dim, self.output_dim, self.combiner = input_dim, output_dim, combiner
        self.supports_jit, self.mask_zero = False, mask_zero
        self.supports_masking = mask_zero
        if mask_zero and combiner is not None and options.get("padding_id") is None:
            options["padding_id"] = 0
        # Create it here: ranks may reach build() at different times, or without data never.
        self.embeddings = backend.create_table(
            input_dim, output_dim, embeddings_initializer, name=kwargs.get("name"),
            dtype=self.variable_dtype, **{"placement": "auto", **options},
        )  # fmt: skip
        # The layer freezes its variable, so that it can thaw it too.
        self.trainable, self.built = is_trainable, True
        if rows is not None:
            self.set_weights(rows if isinstance(rows, list | tuple) and len(rows) == 1 else [rows])

    def call(
        self, inputs: tf.Tensor, weights: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        """Looks up the ids.

        Args:
            inputs: The ids. With a `combiner`, a dense, ragged or sparse matrix.
            weights: A weight for each id. They need a `combiner`.
            training: If false, a dynamic table inserts no keys.

        Returns:
            A row for each id, or with a `combiner` for each row of ids.

        Raises:
            ValueError: There are `weights` but no `combiner`.
            tf.errors.InvalidArgumentError: An id is out of range on any rank.
        """
        is_training = self.trainable and training
        rows = backend.look_up(
            self.embeddings, inputs, weights, self.combiner, is_training, self.mask_zero
        )
        return rows if self.compute_dtype == "float32" else backend.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: tf.Tensor, mask: object = None) -> tf.Tensor | None:
        """Computes the mask of a lookup's result.

        Args:
            inputs: The ids.
            mask: Has no effect.

        Returns:
            Which ids are not masked, or None with a `combiner` or without `mask_zero`.
        """
        return backend.mask_of(inputs) if self.mask_zero and self.combiner is None else None

    def compute_output_shape(
        self, inputs_shape: Sequence[int | None], weights_shape: object = None
    ) -> tuple[int | None, ...]:
        """Computes the shape of a lookup's result.

        Args:
            inputs_shape: The shape of the ids.
            weights_shape: Has no effect.

        Returns:
            The shape.
        """
        return (*(inputs_shape if self.combiner is None else inputs_shape[:1]), self.output_dim)

    def get_config(self) -> NoReturn:
        """Refuses to be saved or cloned by Keras, which would drop the other ranks' rows.

        Raises:
            ValueError: Always.
        """
        raise ValueError(
            f"a Keras file or copy would not hold all rows of the sharded table in {self.name!r}: "
            "use dump and load of roundel.tensorflow.sparse, or for serving roundel.keras.to_local"
        )
