"""Sends and receives between two ranks of a group.

A message is an allgather of the two, to which the receiver adds nothing. It holds the tensor's
bytes, and an empty tensor whose number of rows names the dtype.
"""

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native
from roundel.common._lifecycle import at_init
from roundel.common._ops import Request, submit
from roundel.common._types import Capsule
from roundel.torch._c10d.work import GroupTimeout, Queue, Work
from roundel.torch._compat import as_work
from roundel.torch._ops.cuda import keep_for_current_stream
from roundel.torch._ops.dlpack import from_dlpack, to_dlpack
from roundel.torch._ops.tensors import as_plain, from_plain

_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
_LONGEST_POLL = 0.001


def _bytes_of(plain: Tensor) -> Tensor:
    return plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _capsules(data: Tensor, rows: int) -> list[Capsule]:
    return [to_dlpack(data), to_dlpack(data.new_empty((rows, 0)))]


def _work(handle: int, tensor: Tensor, timeout: float | None) -> Work:
    # A message may take long to arrive, so it must not delay the futures of collectives.
    return Work(handle, [tensor], Queue(timeout, may_idle=True))


class _Receive:
    """A receive posted to the engine. Unless `direct`, its target tensor may be set later."""

    def __init__(self, request: Request, target: Tensor, direct: bool) -> None:
        self._name = request.name
        nothing, outputs = target.new_empty(0, dtype=torch.uint8), None
        self._direct = direct
        if direct:
            self.aim_at(target)
            outputs = _capsules(_bytes_of(self._plain), len(_DTYPES))
        self.handle = submit(request, _capsules(nothing, 0), outputs, None, self._deliver)

    def aim_at(self, target: Tensor) -> None:
        self._target, self._plain = target, as_plain(target, self._name)

    def _deliver(self, outputs: list[Tensor | Capsule]) -> None:
        data, mark = (x if isinstance(x, Tensor) else from_dlpack(x) for x in outputs)
        target, room, sent = self._target, _bytes_of(self._plain), _DTYPES[len(mark)]
        if sent != target.dtype and torch.uint8 not in (sent, target.dtype):
            raise ValueError(
                f"{self._name}: it holds {sent}, but the buffer is of {target.dtype}. Receive "
                f"into a buffer of {sent}, or into buffer.view({sent}) to reinterpret the bytes"
            )
        if len(data) > len(room):
            raise ValueError(f"{self._name}: it has {len(data)} bytes, and the buffer {len(room)}")
        if not self._direct:
            keep_for_current_stream([data])
            room[: len(data)] = data
        if self._plain is not target:
            keep_for_current_stream([self._plain])
            target.detach().copy_(from_plain(self._plain, target.dtype, for_arithmetic=False))


class Mailbox:
    """One group's messages with one tag, on one kind of device. Ranks are numbered as in the job.

    The engine cannot tell who is sending. So a receive from any source posts one for each peer,
    and takes the first that ends. The others stay for later receives.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()
        self._spare: list[tuple[int, _Receive]] = []
        """The receives that have no target yet, oldest first, each with its source."""
        self._unmatched: list[AnySourceWork] = []
        self._lock = threading.Lock()

    def send(self, tensor: Tensor, peer: int, timeout: float | None) -> Work:
        data = _bytes_of(as_plain(tensor, self._label))
        capsules = _capsules(data, _DTYPES.index(tensor.dtype))
        with self._lock:
            handle = submit(self._request(_native.rank(), peer), capsules, capsules, (), None)
        return _work(handle, tensor, timeout)

    def receive(self, tensor: Tensor, peer: int, timeout: float | None) -> Work:
        as_plain(tensor, self._label)  # A tensor that is refused must not use up a message.
        with self._lock:
            self._match()
            if spare := next((each for each in self._spare if each[0] == peer), None):
                work = self._take(spare, tensor, timeout)
                self._post_spares()
                return work
            receive = _Receive(self._request(peer, _native.rank()), tensor, direct=True)
        return _work(receive.handle, tensor, timeout)

    def receive_any(self, work: "AnySourceWork") -> None:
        with self._lock:
            self._unmatched.append(work)
            self._match()  # What has arrived can be received even after its sender has exited.
            self._post_spares()

    def withdraw(self, work: "AnySourceWork") -> None:
        with self._lock:
            if work in self._unmatched:
                self._unmatched.remove(work)

    def match(self, seconds: float) -> None:
        """Waits up to `seconds`, then matches the messages that have arrived with receives."""
        with self._lock:
            handles = [receive.handle for _, receive in self._spare if self._unmatched]
        newest = max((h for h in handles if not _native.has_lost_a_rank(h)), default=-1)
        _native.wait_for(newest, seconds)  # Unlike a sleep, it lets the engine see a deadlock.
        with self._lock:
            self._match()

    def _match(self) -> None:
        has_pending, lost = set(), []
        for spare in list(self._spare):
            source, receive = spare
            if not self._unmatched:
                return
            if source in has_pending or not _native.poll(receive.handle):
                has_pending.add(source)
            elif _native.has_lost_a_rank(receive.handle):
                lost.append(spare)
            else:
                self._give(spare)
        # Once no peer is left to send, a receive fails with the error of one that has exited.
        if self._unmatched and len(dict(lost)) == len(self._unmatched[0].ranks) - 1:
            self._give(lost[0])

    def _give(self, spare: tuple[int, _Receive]) -> None:
        work = self._unmatched.pop(0)
        work.matched = spare[0], self._take(spare, work.tensor, work.seconds)

    def _take(self, spare: tuple[int, _Receive], tensor: Tensor, timeout: float | None) -> Work:
        spare[1].aim_at(tensor)
        self._spare.remove(spare)
        return _work(spare[1].handle, tensor, timeout)

    def _post_spares(self) -> None:
        """Posts one receive per peer for each unmatched receive: one peer may send them all."""
        posted = collections.Counter(source for source, _ in self._spare)
        for needed, work in enumerate(self._unmatched, 1):
            for peer in work.ranks:
                if peer != _native.rank() and posted[peer] < needed:
                    request = self._request(peer, _native.rank())
                    self._spare.append((peer, _Receive(request, work.tensor, direct=False)))

    def _request(self, source: int, destination: int) -> Request:
        if source == destination:
            raise ValueError("a rank cannot send to itself")
        self._counts[source, destination] += 1
        count = self._counts[source, destination]
        name = f"{_native.MESSAGE_PREFIX}{count} from {source} to {destination}, {self._label}"
        return Request("allgather", name, tuple(sorted((source, destination))))


@dataclasses.dataclass
class _GroupMailboxes:
    generation: int
    mailboxes: dict[tuple[int, str], Mailbox] = dataclasses.field(default_factory=dict)


_groups: dict[tuple[str, tuple[int, ...]], _GroupMailboxes] = {}
at_init.append(lambda: None if _native.is_initialized() else _groups.clear())


def open_mailboxes(group: str, ranks: tuple[int, ...]) -> None:
    """Each member calls it for a new group.

    PyTorch reuses the names of destroyed groups, whose sends and receives the engine may still
    have. The generation keeps those from matching the new group's.
    """
    earlier = _groups.get((group, ranks))
    _groups[group, ranks] = _GroupMailboxes(earlier.generation + 1 if earlier else 1)


def mailbox_for(group: str, ranks: tuple[int, ...], tag: int, tensor: Tensor) -> Mailbox:
    known = _groups.get((group, ranks)) or _groups.setdefault((group, ranks), _GroupMailboxes(0))
    key = tag, tensor.device.type
    if mailbox := known.mailboxes.get(key):
        return mailbox
    name = group if known.generation == 1 else f"{group} (generation {known.generation})"
    label = f"group {name} of {len(ranks)} ranks, tag {tag}, {tensor.device.type}"
    return known.mailboxes.setdefault(key, Mailbox(label))


@as_work
class AnySourceWork(dist.Work):
    def __init__(
        self, mailbox: Mailbox, tensor: Tensor, ranks: Sequence[int], timeout: float | None
    ) -> None:
        """`ranks` are the group's, in its order."""
        super().__init__()
        if len(ranks) == 1:
            raise ValueError("the group has no other rank to receive from")
        as_plain(tensor, None)
        self._mailbox, self.tensor, self.ranks, self.seconds = mailbox, tensor, ranks, timeout
        self.matched: tuple[int, Work] | None = None
        self._has_timed_out = False
        mailbox.receive_any(self)

    def is_completed(self) -> bool:
        self._mailbox.match(0)
        return self.matched[1].is_completed() if self.matched else self._has_timed_out

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        if self.matched:
            return self.matched[1].exception()
        return GroupTimeout(self.seconds or 0) if self._has_timed_out else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise RuntimeError(f"Timed out waiting {timeout.total_seconds():g} s for the operation")
        return self._matched()[1].wait()

    def result(self) -> list[Tensor]:
        return self._matched()[1].result()

    def source_rank(self) -> int:
        return self.ranks.index(self._matched()[0])

    def _matched(self) -> tuple[int, Work]:
        if not self._ends_within(self.seconds or math.inf):
            # The caller of recv() cannot wait again after a timeout. Withdraw the receive, so that
            # it does not consume a later message.
            self._mailbox.withdraw(self)
            self._has_timed_out = True
        if self.matched is None:
            raise GroupTimeout(self.seconds or 0)
        return self.matched

    def _ends_within(self, seconds: float) -> bool:
        start = time.monotonic()
        while self.matched is None and not self._has_timed_out:
            if (waited := time.monotonic() - start) > seconds:
                return False
            self._mailbox.match(min(waited / 8, _LONGEST_POLL))
        return True
