import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel.common.exceptions import HorovodInternalError


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, odd: hvd.allreduce_(t[odd:], name="w"), r"shape is \[4\] on rank 0 but \[3\]"),
        (
            lambda t, odd: hvd.allreduce_(t.view(torch.int32) if odd else t, name="w"),
            "dtype is float32 on rank 0 but int32",
        ),
        (lambda t, odd: hvd.allreduce_(t, name="w", op=odd), "op is Average on rank 0 but Sum"),
        (lambda t, odd: hvd.broadcast_(t, odd, name="w"), "root is 0 on rank 0 but 1"),
    ],
)
def test_a_disagreement_is_named_on_all_ranks(call, message):
    tensor = torch.full((4,), hvd.rank() + 1.0)
    with pytest.raises(HorovodInternalError, match=f"Mismatched .* 'w': {message} on ranks? 1"):
        call(tensor, min(hvd.rank(), 1))
    assert tensor.tolist() == [hvd.rank() + 1] * 4
    assert hvd.allreduce(tensor, name="w", op=hvd.Min).tolist() == [1] * 4


@pytest.mark.usefixtures("several_ranks")
def test_a_name_in_flight_is_refused():
    if hvd.rank() != 0:
        hvd.barrier()
    handle = hvd.allreduce_async(torch.ones(1), name="twice")
    if hvd.rank() == 0:
        with pytest.raises(ValueError, match="'twice' is already in flight"):
            hvd.allreduce_async(torch.ones(1), name="twice")
        hvd.barrier()
    assert hvd.synchronize(handle) == 1


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t: hvd.broadcast(t, 9, name="w"), ValueError, "'w': root 9 is not a rank"),
        (lambda t: hvd.allreduce(t, hvd.Sum), ValueError, "an op as op="),
        (lambda t: hvd.allreduce_(t, hvd.Average), ValueError, "an op as op="),
        (lambda t: hvd.allreduce(t, average=True, op=hvd.Sum), ValueError, "not both"),
        (lambda t: hvd.allreduce(t, "loss"), ValueError, "pass a name as name="),
        (lambda t: hvd.allreduce(t, op=6), ValueError, "6 is not an op"),
        (lambda t: hvd.allreduce(t, op="sum"), TypeError, "op must be Average, .* not 'sum'"),
        (lambda t: hvd.allreduce(t, name=3), TypeError, "name must be a string, not 3"),
        (lambda t: hvd.broadcast(t, 2**40), TypeError, "root_rank must be a rank"),
        (lambda t: hvd.allreduce(t, compression="fp16"), TypeError, "compression must be"),
        (lambda t: hvd.allreduce(t.bool()), ValueError, "bool cannot be averaged"),
        (lambda t: hvd.allreduce(t.cfloat(), op=hvd.Max), ValueError, "Max is not defined"),
        (lambda t: hvd.allreduce_(t[0].expand(3)), ValueError, "expanded"),
        (lambda t: hvd.grouped_allreduce(t), TypeError, "list of tensors"),
        (lambda t: hvd.grouped_allreduce_([t, t.bool()]), ValueError, "tensor 1: bool"),
        (lambda t: hvd.grouped_allreduce_([t, t]), ValueError, "share memory"),
        (lambda t: hvd.alltoall(t, [3] * hvd.size()), ValueError, "do not add up"),
        (lambda t: hvd.alltoall(t, [0.5] * hvd.size()), TypeError, "splits must be integers"),
        (lambda t: hvd.alltoall(t, []), ValueError, "splits"),
        (lambda t: hvd.reducescatter(t[0]), ValueError, "scalar"),
        (lambda t: hvd.sparse_allreduce_async(t, "w", hvd.Sum), TypeError, "sparse COO"),
        (lambda t: hvd.broadcast_object(t, 9), ValueError, "root_rank 9"),
        (lambda t: hvd.start_timeline("/no/such/folder/t"), ValueError, "/folder/t': No such"),
        (lambda t: hvd.allreduce(t, process_set=hvd.ProcessSet([0])), ValueError, "not registered"),
        (lambda t: hvd.allreduce_(t.to_sparse()), ValueError, "sparse"),
        (lambda t: hvd.allreduce_(t.to("meta")), ValueError, "is on meta"),
        (lambda t: hvd.allreduce_(t.numpy()), TypeError, "torch.Tensor, not ndarray"),
        (lambda t: hvd.allgather(t.tolist()), TypeError, "torch.Tensor, not list"),
        (lambda t: hvd.allgather(t, process_set=[0]), TypeError, "process_set"),
        (lambda t: hvd.empty((2, -1)), ValueError, "negative"),
        (lambda t: hvd.empty(2, torch.chalf), ValueError, "not supported"),
        (lambda t: hvd.empty(2**58), MemoryError, "cannot allocate 1 EiB"),
        (lambda t: hvd.broadcast_parameters(nn.Linear(1, 1), 0), ValueError, "state_dict"),
        (lambda t: hvd.broadcast_parameters([("a", t), ("a", t)], 0), ValueError, "repeats.*'a'"),
        (lambda t: hvd.broadcast_parameters({"a": t, "b": 1}, 0), TypeError, "'b' must be"),
    ],
)
def test_a_bad_argument_is_refused_at_once(call, kind, message):
    if hvd.rank() == 0:
        with pytest.raises(kind, match=message):
            call(torch.ones(2))
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m: {"named_parameters": m.parameters()}, "pairs"),
        (lambda m: {"named_parameters": [("w", m.weight), ("w", m.bias)]}, r"repeat: \['w'\]"),
        (lambda m: {"named_parameters": [("w", m.weight)]}, "lacks 1 of"),
        (lambda m: {"backward_passes_per_step": 0}, "backward_passes_per_step"),
        (lambda m: {"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        (lambda m: {"op": 6}, "not an op"),
    ],
)
def test_a_bad_optimizer_argument_is_refused(arguments, message):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), **arguments(model))


@pytest.mark.usefixtures("several_ranks")
def test_a_parameter_that_some_ranks_lack_is_named():
    model = nn.Linear(2, 2, bias=hvd.rank() == 0)
    with pytest.raises(HorovodInternalError, match=r"'bias' is missing on ranks \[1"):
        hvd.broadcast_parameters(model.state_dict(), 0)


@pytest.mark.usefixtures("several_ranks")
def test_models_of_different_widths_fail_in_backward():
    model = nn.Linear(2 + min(hvd.rank(), 1), 2)
    hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model.named_parameters())
    with pytest.raises(HorovodInternalError, match=r"\.weight': shape is \[2, 2\] on rank 0"):
        model.weight.sum().backward()


@pytest.mark.usefixtures("several_ranks")
def test_a_stray_backward_on_one_rank_is_an_error():
    model = nn.Linear(2, 2)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))

    def step():
        for _ in range(2 if hvd.rank() == 0 else 1):
            optimizer.zero_grad()
            model.weight.sum().backward()
        optimizer.step()

    with pytest.raises(HorovodInternalError, match="rank 0 ran more of them"):
        step()


def test_skipping_a_reduction_that_is_due_is_an_error():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), backward_passes_per_step=2)
    weight.sum().backward()
    with optimizer.skip_synchronize(), pytest.raises(RuntimeError, match="not been reduced"):
        optimizer.step()
    assert weight.item() == 0
