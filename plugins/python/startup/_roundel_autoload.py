"""Names the back end to PyTorch.

It lies outside the package, because PyTorch 2.5 and later import it with every `import torch`. The
package is imported only once a program makes a group.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _create_group(options: object, backend_options: object) -> "ProcessGroup":
    from roundel.torch._c10d.registration import create_group

    return create_group(options, backend_options)


def name_backend() -> None:
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "ROUNDEL"):
        dist.Backend.register_backend(
            "roundel", _create_group, extended_api=True, devices=["cpu", "cuda"]
        )


def register() -> None:
    import torch

    # Later versions read the entry point `torch.distributed.backends`, which also lets a group
    # start without MASTER_ADDR.
    if torch.__version__ < "2.14":
        name_backend()
