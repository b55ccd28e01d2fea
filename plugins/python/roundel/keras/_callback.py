"""The base of Roundel's callbacks."""

from roundel.keras._backends.active import keras


class Callback(keras.callbacks.Callback):
    """Adds the methods that tf_keras calls, which may be in use without TF_USE_LEGACY_KERAS."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks
