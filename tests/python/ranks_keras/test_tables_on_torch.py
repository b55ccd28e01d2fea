"""A table of roundel.torch.sparse inside a Keras model. All ranks run it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roundel.keras as hvd
from roundel.keras._backends.active import keras

pytestmark = [
    pytest.mark.usefixtures("engine"),
    pytest.mark.skipif(keras.backend.backend() != "torch", reason="it is about PyTorch"),
]

ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.fixture
def model():
    from roundel.torch.sparse import ShardedEmbedding

    class Frozen(keras.Model):
        def __init__(self):
            super().__init__()
            rows = keras.ops.convert_to_tensor(ROWS)
            table = ShardedEmbedding.from_pretrained(rows, placement="rows").requires_grad_(False)
            self.table = keras.layers.TorchModuleWrapper(table)
            self.own = self.add_weight((2,), keras.initializers.Constant(hvd.rank()))
            self.built = True

    return Frozen()


def test_mirroring_leaves_shards_alone(model):
    hvd.mirror(model)
    assert_array_equal(model.table.module.gather()[1], ROWS)
    assert not model.own.numpy().any()
    hvd.verify_mirrored(model, buffers=True)


def test_an_elastic_state_refuses_them(model):
    with pytest.raises(ValueError, match="use a TorchState"):
        hvd.elastic.KerasState(model)
