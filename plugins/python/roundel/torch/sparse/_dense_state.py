"""Writes a state_dict as JSON and named tensors, so that loading runs no code."""

import json
from typing import Any

import torch
from torch import Tensor

from roundel import _native
from roundel.common._types import Capsule, StateDict
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import from_plain, to_host_capsule
from roundel.torch._shard_tensor.tensor import require_whole

_FRAMEWORK = "torch"


def pack(state: StateDict) -> _native.sparse.DenseState:
    tensors: dict[str, Capsule] = {}

    def encode(value: object, path: str) -> object:
        if isinstance(value, Tensor):
            require_whole(value, f"save {path}, which is made of it")
            while path in tensors:
                path += "'"
            tensors[path] = to_host_capsule(value.detach().to_dense(), path)
            dims = value.sparse_dim() if value.is_sparse else 0
            return {
                "tensor": path,
                "dtype": str(value.dtype).removeprefix("torch."),
                "sparse": dims,
            }
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, encode(item, f"{path}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, str | int | float | None):
            return value
        raise TypeError(f"a checkpoint cannot hold {path}, which is a {type(value).__name__}")

    document = {key: encode(value, key) for key, value in state.items()}
    return _native.sparse.DenseState(tensors, json.dumps({_FRAMEWORK: document}))


def unpack(dense: _native.sparse.DenseState) -> StateDict:
    """Returns what `pack` was given, or an empty dict if another framework wrote the checkpoint."""
    tensors = dense.tensors

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            plain = from_dlpack(tensors[value["tensor"]])
            tensor = from_plain(plain, getattr(torch, value["dtype"]), False)
            return tensor.to_sparse(value["sparse"]) if value["sparse"] else tensor
        if "tuple" in value:
            return tuple(decode(value["tuple"]))
        return {key: decode(item) for key, item in value["dict"]}

    document = json.loads(dense.text or "{}").get(_FRAMEWORK, {})
    return {key: decode(value) for key, value in document.items()}
