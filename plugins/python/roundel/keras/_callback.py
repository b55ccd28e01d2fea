"""The base of Roundel's callbacks."""

from roundel.common._keras._compat import as_callback
from roundel.keras._backends.active import keras


@as_callback
class Callback(keras.callbacks.Callback):
    """Adds the methods that tf_keras calls, which may be in use without TF_USE_LEGACY_KERAS."""

    def _wants_train_batches(self) -> bool:
        return True

    def _wants_test_batches(self) -> bool:
        return False

    _wants_predict_batches = _wants_test_batches
