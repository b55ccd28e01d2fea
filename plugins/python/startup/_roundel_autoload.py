"""Names the back end to a PyTorch that does not read the entry point `torch.distributed.backends`.

PyTorch 2.5 and later call this at the end of every `import torch`. So it lies outside the package,
which is imported only once a program makes a group.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _create_group(options: object, backend_options: object) -> "ProcessGroup":
    from roundel.torch._c10d.registration import create_group

    return create_group(options, backend_options)


def register() -> None:
    import torch.distributed as dist

    # The other entry point is better, since it also lets a group start without MASTER_ADDR.
    if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend.register_backend(
            "roundel", _create_group, extended_api=True, devices=["cpu", "cuda"]
        )
