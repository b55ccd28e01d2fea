"""Makes `import horovod...` give Roundel. Its folder is on the path only when that is asked for."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from roundel import run
from roundel.common._horovod import with_horovod_factors

__all__ = ["run"]

# Scripts test this for Horovod's features.
__version__ = "0.28.1"

_TORCH_PARTS = ["compression", "functions", "mpi_ops", "optimizer", "sync_batch_norm"]
_TENSORFLOW_PARTS = ["compression", "functions", "mpi_ops", "sync_batch_norm"]
_KERAS = ["keras", "keras.callbacks", "tensorflow.keras", "tensorflow.keras.callbacks"]
_ELASTIC = [f"{name}.elastic" for name in ("torch", "tensorflow", "keras", "tensorflow.keras")]
_ELASTIC += ["torch.elastic.state"]
_TARGETS = {
    "horovod.common": "roundel.common",
    "horovod.common.exceptions": "roundel.common.exceptions",
    "horovod.common.process_sets": "roundel.common._process_sets",
    "horovod.runner": "roundel._run",
    "horovod.torch": "roundel.torch",
    **{f"horovod.torch.{part}": "roundel.torch" for part in _TORCH_PARTS},
    "horovod.tensorflow": "roundel.tensorflow",
    **{f"horovod.tensorflow.{part}": "roundel.tensorflow" for part in _TENSORFLOW_PARTS},
    **{f"horovod.{module}": f"roundel.{module}" for module in _KERAS + _ELASTIC},
    "horovod.torch.elastic.sampler": "roundel.torch.elastic",
}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("horovod."):
            return None
        if name not in _TARGETS:
            raise ModuleNotFoundError(
                f"Roundel stands in for Horovod, and has no {name}", name=name
            )
        return importlib.util.spec_from_loader(name, self)

    def exec_module(self, module: ModuleType) -> None:
        target = importlib.import_module(_TARGETS[module.__name__])
        is_adapter = hasattr(target, "allgather")
        # The import statement returns whatever sys.modules now holds under this name.
        sys.modules[module.__name__] = with_horovod_factors(target) if is_adapter else target


sys.meta_path.insert(0, _Aliases())
