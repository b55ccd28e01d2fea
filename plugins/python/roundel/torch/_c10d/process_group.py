"""A torch.distributed process group that runs on the engine. PyTorch dictates the method names."""

# PyTorch's stubs add short forms of the methods, which torch.distributed does not call.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native
from roundel.common._lifecycle import allow_early_exit
from roundel.common._ops import Average, Max, Min, Product, Request, Sum
from roundel.common._process_sets import members_of
from roundel.torch._c10d.gloo_groups import close_gloo_groups
from roundel.torch._c10d.messages import AnySourceWork, Mailbox, mailbox_for
from roundel.torch._c10d.monitored_barrier import report_late_ranks
from roundel.torch._c10d.work import Queue, Work
from roundel.torch._compat import as_process_group, eager, is_dynamo_compiling, is_registered
from roundel.torch._ops import user_reductions
from roundel.torch._ops.cuda import keep_for_current_stream
from roundel.torch._ops.sparse_allreduce import start_sparse
from roundel.torch._ops.submit import start, start_into

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_OP_NAMES = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}
# A ReduceOp's hash is its kind's number, and much quicker to get.
_OPS_BY_HASH = {kind: _OPS[name] for kind, name in _OP_NAMES.items() if name in _OPS}

Reducing: TypeAlias = (
    "dist.AllreduceOptions | dist.ReduceOptions | dist.ReduceScatterOptions | None"
)


def _op(opts: object) -> int:
    """Returns the engine's op for `opts.reduceOp`, or -1 if none matches it directly."""
    return _OPS_BY_HASH.get(hash(getattr(opts, "reduceOp", None)), -1)


def _op_name(opts: object) -> str:
    op: Any = getattr(opts, "reduceOp", opts)
    return "SUM" if op is None else _OP_NAMES[int(getattr(op, "op", op))]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _fill(targets: Sequence[Tensor], flat: Tensor) -> None:
    counts = [target.numel() for target in targets]
    if sum(counts) != flat.numel():
        raise ValueError(f"{flat.numel()} elements arrived for outputs that hold {sum(counts)}")
    for target, part in zip(targets, flat.split(counts), strict=True):
        target.detach().copy_(part.view(target.shape))


def _require_splits(received: Sequence[int], expected: Sequence[int]) -> None:
    if list(received) != list(expected):
        raise ValueError(
            f"the ranks sent {list(received)}, but the outputs expect {list(expected)}"
        )


def _start_flat(request: Request, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Starts on flattened tensors, since PyTorch requires only the element counts to match."""
    flats = [output.detach().contiguous().view(-1) for output in outputs]

    def deliver(_: object) -> None:
        for output, flat in zip(outputs, flats, strict=True):
            if not output.is_contiguous():
                keep_for_current_stream([flat])
                _fill([output], flat)

    sources = flats if inputs is outputs else [tensor.detach().reshape(-1) for tensor in inputs]
    return start_into(request, sources, flats, deliver)


@as_process_group
class ProcessGroupRoundel(dist.ProcessGroup):
    def __init__(self, ranks: list[int], name: str, timeout: timedelta) -> None:
        super().__init__(ranks.index(_native.rank()), len(ranks))
        self._given_ranks, self._ranks = ranks, tuple(sorted(ranks))
        self._description = ""
        self._calls = _native.GroupCalls("", members_of(self._ranks))
        self._take_name(name)
        self._queue = Queue(None)
        self.set_timeout(timeout)
        allow_early_exit(close_gloo_groups)

    def getBackendName(self) -> str:
        return "roundel"

    def getGroupName(self) -> str:
        return self._name

    def _take_name(self, name: str) -> None:
        self._name = name
        self._calls.rename(f"roundel.group {name}, call ")

    def _take_description(self, description: str) -> None:
        self._description = description

    def _backend_for(self, _device: torch.device) -> "ProcessGroupRoundel":
        return self

    @property
    def _served_devices(self) -> list[torch.device]:
        # Report no devices until the group is made, or PyTorch attaches a recorder that cannot
        # work.
        if not is_registered(self):
            return []
        return list(map(torch.device, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]))

    def set_timeout(self, timeout: timedelta) -> None:
        # PyTorch's default would end a long evaluation on one rank. The engine reports real hangs.
        is_default = timeout == dist.constants.default_pg_timeout
        self._queue.timeout = None if is_default else timeout.total_seconds()

    supports_coalescing = supports_splitting = False
    group_name = property(getGroupName)
    group_desc = property(lambda self: self._description)

    def barrier(self, opts: object = None) -> Work:
        # As on NCCL, all ranks' GPUs have then done their earlier work.
        given = getattr(opts, "device_ids", None) if torch.cuda.is_initialized() else None
        for gpu in given or filter(None, [self._queue.last_gpu]):
            torch.cuda.current_stream(gpu).synchronize()
        return self._work(_native.barrier(self._calls.next_name(), members_of(self._ranks)), [])

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """A barrier in which rank 0 names the ranks that have not come in time."""
        report_late_ranks(self, timeout, wait_all_ranks)
        self.barrier().wait()

    def broadcast(self, tensors: list[Tensor], opts: dist.BroadcastOptions | None = None) -> Work:
        if is_dynamo_compiling():  # A compiled DDP calls it, and Dynamo fails to trace a group.
            uncompiled = eager(ProcessGroupRoundel.broadcast)
            return uncompiled(self, tensors, opts)
        root = self._given_ranks[0 if opts is None else opts.rootRank]
        if (handle := self._calls.broadcast(tensors, root)) < 0:
            handle = _start_flat(self._request("broadcast", root=root), tensors, tensors)
        return self._work(handle, tensors)

    def allreduce(self, tensors: list[Tensor], opts: Reducing = None) -> Work | None:
        """Returns None for a blocking call that has ended, as `dist.all_reduce` allows."""
        handle = -1 if user_reductions.is_watching else self._calls.allreduce(tensors, _op(opts))
        if handle < 0:
            return self._allreduce([tensors] if isinstance(tensors, Tensor) else tensors, opts)
        if getattr(opts, "asyncOp", True) or not self._queue.try_end(handle):
            return Work(handle, tensors, self._queue)
        return None

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Reducing = None) -> Work:
        return self._allreduce(tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: dist.ReduceOptions) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.allreduce_coalesced(
            tensors if is_root else [tensor.detach().clone() for tensor in tensors], opts
        )

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None
    ) -> Work:
        def deliver(results: list[Tensor]) -> None:
            for targets, flat in zip(outputs, results, strict=True):
                _fill(targets, flat)

        handle = start(self._request("allgather"), [t.reshape(-1) for t in inputs], deliver)
        return self._work(handle, [tensor for targets in outputs for tensor in targets])

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None
    ) -> Work:
        return self.allgather([list(by_rank) for by_rank in zip(*outputs, strict=True)], inputs)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None
    ) -> Work:
        if (handle := self._calls.allgather(inputs, outputs)) < 0:
            handle = _start_flat(self._request("allgather"), inputs, outputs)
        return self._work(handle, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        return self.all_gather_single_coalesced([output], [input])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Reducing = None
    ) -> Work:
        if (handle := self._calls.reducescatter(inputs, outputs, _op(opts))) < 0:
            for whole, share in zip(inputs, outputs, strict=True):
                if whole.numel() != share.numel() * self.size():
                    raise ValueError(
                        f"reduce_scatter's input has {whole.numel()} elements, but must have "
                        f"{self.size()} times the output's {share.numel()}"
                    )
            handle = _start_flat(self._reduction("reducescatter", opts), inputs, outputs)
        return self._work(handle, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Reducing = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Reducing = None
    ) -> Work:
        [parts] = inputs
        if len({part.numel() for part in parts}) == 1:
            return self.reduce_scatter_single(outputs[0], _flat(parts), opts)
        handle = start(
            self._reduction("allreduce", opts),
            parts,
            lambda sums: _fill(outputs, sums[self.rank()].view(-1)),
        )
        return self._work(handle, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: object = None,
    ) -> Work:
        expected = output_splits or [len(output) // self.size()] * self.size()
        if input.untyped_storage().data_ptr() == output.untyped_storage().data_ptr():
            input = input.detach().clone()
        handle = start_into(
            self._request("alltoall"), [input], [output],
            lambda results: _require_splits(results[1], expected), input_splits or (),
        )  # fmt: skip
        return self._work(handle, [output])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> Work:
        def deliver(results: list[Tensor]) -> None:
            _require_splits(results[1].tolist(), [output.numel() for output in outputs])
            _fill(outputs, results[0])

        splits = [tensor.numel() for tensor in inputs]
        return self._work(
            start(self._request("alltoall"), [_flat(inputs)], deliver, splits), outputs
        )

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: dist.GatherOptions
    ) -> Work:
        return self.alltoall(*self._as_alltoall(outputs, inputs[0], opts.rootRank))

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: dist.ScatterOptions
    ) -> Work:
        return self.alltoall(*reversed(self._as_alltoall(inputs, outputs[0], opts.rootRank)))

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        [tensor] = tensors
        return self._mailbox(tensor, tag).send(tensor, self._given_ranks[peer], self._queue.timeout)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        [tensor] = tensors
        work = self._mailbox(tensor, tag).receive(
            tensor, self._given_ranks[peer], self._queue.timeout
        )
        work.source = peer
        return work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> AnySourceWork:
        [tensor] = tensors
        return AnySourceWork(
            self._mailbox(tensor, tag), tensor, self._given_ranks, self._queue.timeout
        )

    # Their names in earlier versions of PyTorch.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _mailbox(self, tensor: Tensor, tag: int) -> Mailbox:
        return mailbox_for(self._name, self._ranks, tag, tensor)

    def _request(self, kind: str, **fields: Any) -> Request:
        return Request(kind, self._calls.next_name(), self._ranks, **fields)

    def _reduction(self, kind: str, opts: Any, name: str | None = None) -> Request:
        op, name = _op_name(opts), name or self._calls.next_name()
        if op == "PREMUL_SUM":
            return Request(kind, name, self._ranks, Sum, float(opts.reduceOp.__getstate__()[1]))
        if op not in _OPS:
            raise ValueError(f"the roundel back end has no {op} for {kind}")
        return Request(kind, name, self._ranks, _OPS[op])

    def _work(self, handle: int, outputs: list[Tensor]) -> Work:
        return Work(handle, outputs, self._queue)

    def _allreduce(self, tensors: list[Tensor], opts: Reducing) -> Work:
        name = self._calls.next_name()
        user_reductions.note("allreduce", None, tensors, in_place=True)
        if tensors and tensors[0].is_sparse:
            op = self._reduction("allreduce", opts, name).op
            handle = start_sparse(tensors[0], name, op, self._ranks, tensors[0].copy_)
            return self._work(handle, tensors)
        if combine := _BITWISE.get(_op_name(opts)):
            return self._allreduce_bits(name, tensors, combine)
        request = self._reduction("allreduce", opts, name)
        return self._work(start_into(request, tensors, tensors, list), tensors)

    def _allreduce_bits(
        self, name: str, tensors: list[Tensor], combine: Callable[..., Tensor]
    ) -> Work:
        def deliver(stacks: list[Tensor]) -> None:
            for tensor, stack in zip(tensors, stacks, strict=True):
                tensor.copy_(functools.reduce(combine, stack))

        request = Request("allgather", name, self._ranks)
        return self._work(start(request, [t[None] for t in tensors], deliver), tensors)

    def _as_alltoall(
        self, at_root: list[list[Tensor]], own: Tensor, root: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns a gather's outputs and inputs in the form that an alltoall takes."""
        nothing = [own.new_empty(0)] * self.size()
        return at_root[0] if self.rank() == root else nothing, [
            *nothing[:root],
            own,
            *nothing[root + 1 :],
        ]
