"""The code that Roundel runs around one optimizer's step, clipping and unscaling."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._ops import Average, Request
from roundel.common._process_sets import place_in
from roundel.torch._compat import eager, is_sharded_by_torch
from roundel.torch._mirroring.first_forward import FirstForwardMirror
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._mirroring.sharded_state import ShardedState
from roundel.torch._ops.dispatch import run
from roundel.torch._optim.backward_hooks import backward_hooks
from roundel.torch._optim.frozen import FrozenCheck
from roundel.torch._optim.gradient import OptimizerPolicy, Origin, Tracked
from roundel.torch._optim.guard import OptimizerGuard
from roundel.torch._optim.hyperparameters import Hyperparameters
from roundel.torch._optim.sparse_momentum import densify_for_momentum, restore_sparse_gradients
from roundel.torch._optim.table_updater import TableUpdater
from roundel.torch._optim.versions import address_of
from roundel.torch._shard_tensor.stepping import cover_shards
from roundel.torch._sync_batch_norm import agree_on_numbers, norms_with
from roundel.torch._tables.shard import is_of_table, shard_of

Arguments = tuple[tuple[object, ...], dict[str, object]]
Closure = Callable[[], object]

all_hooks: "weakref.WeakValueDictionary[int, GradientHooks]" = weakref.WeakValueDictionary()
"""In the order in which their optimizers were wrapped, which is the same on all ranks."""
_numbers = itertools.count()


def require_unsharded(parameters: Iterable[Tensor]) -> None:
    if any(map(is_sharded_by_torch, parameters)):
        raise ValueError(
            "DistributedOptimizer cannot train DTensors or the parameters of FSDP, of which a rank "
            "holds only a part. PyTorch reduces their gradients itself: use the plain optimizer"
        )


class OptimizerHooks:
    """The base class leaves the optimizer alone, which suits a rank outside its process set."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: OptimizerPolicy) -> None:
        self.original = original  # A scheduler made before wrapping refers to it only weakly.
        self.policy = policy
        self.skip_synchronize = False
        self.are_suspended = False
        self.scaler: object = None
        """The last GradScaler that has acted on the optimizer."""
        self._names = names
        require_unsharded(parameters_of(original))
        agree_on_numbers(norms_with(parameters_of(original)))
        self._check_tables()

    def track_new_parameters(self) -> None:
        require_unsharded(parameters_of(self.original))
        self._check_tables()

    def _check_tables(self) -> None:
        for parameter in parameters_of(self.original):
            if (shard := shard_of(parameter)) is not None:
                self.policy.require_fit_for_tables(shard.name)

    def synchronize(self) -> None:
        pass

    @contextlib.contextmanager
    def unscaling(self, scaler: object) -> Iterator[None]:
        self.scaler = scaler
        yield

    def forget_gradients(self, zeroed: bool = False) -> None:
        pass

    def leave_to_ddp(self, reduced: set[int]) -> None:
        """Stops reducing the parameters with these ids during backward, since DDP will do that."""

    def before_step(
        self, _: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        return args, kwargs

    def after_step(self, *_: object) -> None:
        pass


class GuardedHooks(OptimizerHooks):
    """Adds the guard against drift, for a rank that trains with others."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: OptimizerPolicy) -> None:
        super().__init__(original, names, policy)
        self._prefix = backward_hooks.prefix_for(policy.ranks)
        self._guard = OptimizerGuard(original, names, policy)
        self._frozen = FrozenCheck(policy.ranks)
        parameters = [parameter for _, parameter in self._guard.parameters()]
        self._first_forward = FirstForwardMirror(
            parameters, f"roundel.mirror.{self._prefix}start", policy.ranks, self._mirror
        )

    def leave_to_ddp(self, reduced: set[int]) -> None:
        if self.policy.op == Average or reduced.isdisjoint(map(id, parameters_of(self.original))):
            return
        if place_in(self.policy.ranks)[1] > 1:
            raise ValueError(
                "DistributedDataParallel averages the gradients before DistributedOptimizer's op "
                "can apply: use op=Average, or only one of the two"
            )

    def _mirror(self, module: nn.Module) -> None:
        require_unsharded(parameters_of(self.original))
        self._guard.mirror(min(self.policy.ranks, default=0), module)

    def _settings(self, scaler: object) -> Hyperparameters:
        return Hyperparameters(self.original, scaler, self._guard.steps + 1, self.policy.is_checked)

    def _count_step(self) -> None:
        self._guard.count_step()
        if not self._guard.is_alone:
            if self._guard.steps == 1:
                self._first_forward.stop()
            self._frozen.after_step(self._guard.steps)


class GradientHooks(GuardedHooks):
    """Has the optimizer step on reduced gradients."""

    def __init__(self, original: Optimizer, names: dict[int, str], policy: OptimizerPolicy) -> None:
        super().__init__(original, names, policy)
        self._closure: Closure | None = None
        self.sharded_state: ShardedState | None = None
        policy.begin_step()
        if isinstance(original, torch.optim.SparseAdam):
            policy.sparse_as_dense = False  # It updates only the rows that a gradient lists.
        self.tracked: dict[int, Tracked] = {}
        self._tables = TableUpdater(original, policy, self._step_without_hooks)
        self.track_new_parameters()
        all_hooks[next(_numbers)] = self

    def track_new_parameters(self) -> None:
        for parameter in parameters_of(self.original):
            if id(parameter) in self.tracked:
                continue
            if is_of_table(parameter):
                self._tables.track(parameter)
            else:
                # accelerate swaps FSDP2's sharded parameters into the optimizer.
                require_unsharded([parameter])
                name = self._prefix + self._names.get(id(parameter), f"#{len(self.tracked)}")
                gradient = backward_hooks.track(parameter, name, self.policy)
                self.tracked[id(parameter)] = (parameter, gradient)

    @eager
    def synchronize(self) -> None:
        self.track_new_parameters()
        backward_hooks.synchronize(self.policy, self.tracked.values(), self._settings(self.scaler))

    @contextlib.contextmanager
    def unscaling(self, scaler: object) -> Iterator[None]:
        """Reduces the gradients first, so that GradScaler sees the same overflows on all ranks."""
        self.scaler = scaler
        self.synchronize()
        yield
        for parameter, gradient in self.tracked.values():
            if gradient.is_reduced:
                gradient.mark_reduced(parameter.grad)

    def before_clipping(self, given: set[int]) -> set[int]:
        """Reduces the gradients at these addresses that are still local.

        Returns the addresses that belong to this optimizer.
        """
        own = [(p.grad, g) for p, g in self.tracked.values() if address_of(p.grad) in given]
        if any(
            g.policy is self.policy and grad is not None and g.awaits_reduction(grad)
            for grad, g in own
        ):
            before = [(p, p.grad) for p, _ in self.tracked.values()]
            for _, gradient in own:
                if gradient.origin is Origin.CREATED:
                    # The clipping code holds this tensor, so reduce into it and do not replace it.
                    gradient.origin = Origin.ADDED
            self.synchronize()
            if any(parameter.grad is not grad for parameter, grad in before):
                raise RuntimeError(
                    "clipping would miss gradients that other ranks have, or that are sparse or "
                    "expanded: call optimizer.synchronize() just before clipping"
                )
        self.policy.is_clipped_early |= any(
            grad is not None and g.is_reduced and not g.is_unchanged(grad) for grad, g in own
        )
        return {address_of(grad) for grad, _ in own}

    @eager
    def forget_gradients(self, zeroed: bool = False) -> None:
        self.policy.passes_run = 0
        self.policy.is_clipped_early = False
        for parameter, gradient in self.tracked.values():
            gradient.expire(parameter, zeroed)

    def leave_to_ddp(self, reduced: set[int]) -> None:
        super().leave_to_ddp(reduced)
        for key in reduced & self.tracked.keys():
            self.tracked[key][1].leave_to_ddp()

    @eager
    def before_step(
        self, _: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        # args[0] is the optimizer.
        if callable(closure := kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._distributed(closure)}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._distributed(args[1]), *args[2:])
        else:
            self._require_reduced()
            self._prepare_update()
        return args, kwargs

    @eager
    def _prepare_update(self) -> None:
        if self.sharded_state:
            self.sharded_state.begin_step(self.policy.is_checked, self._guard.check)
        self._tables.step()
        densify_for_momentum(self.original)

    def _require_reduced(self) -> None:
        if self.skip_synchronize and any(
            g.origin and p.grad is not None for p, g in self.tracked.values()
        ):
            raise RuntimeError(
                "step() inside skip_synchronize() would use gradients that have not been reduced: "
                "call optimizer.synchronize() after the last backward pass"
            )
        # This runs under skip_synchronize() too, since it sends no gradient that is already equal
        # on all ranks.
        self.synchronize()

    def _step_without_hooks(self) -> None:
        self.are_suspended = True
        try:
            densify_for_momentum(self.original)
            type(self.original).step(self.original)
            restore_sparse_gradients(self.original)
        finally:
            self.are_suspended = False

    @eager
    def after_step(self, *_call: object) -> None:
        self._closure = None
        if self.sharded_state:
            self.sharded_state.end_step()  # PyTorch 2.1 may have run no hook.
        restore_sparse_gradients(self.original)
        cover_shards()
        self.forget_gradients()
        for _, gradient in self.tracked.values():
            gradient.is_left_to_ddp = False
        self.policy.begin_step()
        self._count_step()

    def _distributed(self, closure: Closure) -> Closure:
        """Wraps a closure to reduce its gradients, and its loss, on which LBFGS branches."""

        if closure is self._closure:
            return closure  # A subclass has passed it on to its base's step().

        def distributed() -> object:
            self.forget_gradients()
            loss = closure()
            self.synchronize()
            self._prepare_update()
            if not isinstance(loss, Tensor | float | int):
                return loss
            local = (
                loss.detach()
                if isinstance(loss, Tensor)
                else torch.tensor(loss, dtype=torch.float64)
            )
            request = Request("allreduce", "roundel.loss", self.policy.ranks, self.policy.op)
            [total] = run(request, [local])
            return total if isinstance(loss, Tensor) else total.item()

        self._closure = distributed
        return distributed
