"""One test for each private API of JAX that Roundel uses, to say which one a release broke."""

import dataclasses
import pkgutil

import jax
import jax.numpy as jnp
import optax
import pytest
from jax._src.interpreters import mlir
from jax.ad_checkpoint import checkpoint_name

import roundel.jax as hvd
from roundel.jax import _compat


@pytest.mark.parametrize(
    "name",
    [
        "jax._src.core:Effect",
        "jax._src.core:abstract_token",
        "jax._src.dispatch:runtime_tokens.current_tokens",
        "jax._src.dispatch:runtime_tokens.output_runtime_tokens.clear",
        "jax._src.effects:ordered_effects.add_type",
        "jax._src.effects:lowerable_effects.add_type",
        "jax._src.effects:control_flow_allowed_effects.add_type",
        "jax._src.effects:custom_derivatives_allowed_effects.add_type",
        "jax._src.effects:remat_allowed_effects.add_type",
        "jax._src.interpreters.mlir:lower_fun",
        "jax._src.pjit:_pjit_call_impl_python",
        "jax._src.interpreters.mlir:register_lowering",
        "jax._src.interpreters.mlir:TokenSet.update_tokens",
        "jax._src.interpreters.mlir:LoweringRuleContext.replace",
        "jax._src.interpreters.mlir:LoweringRuleContext.set_tokens_out",
        "jax._src.lib.mlir:ir.ArrayAttr",
        "jax._src.lib.mlir:ir.BlockArgument",
        "jax._src.lib.mlir:ir.StringAttr",
        "jax.extend.mlir.dialects.stablehlo:OptimizationBarrierOp",
        "jax.extend.core:Primitive.def_effectful_abstract_eval",
        "jax.interpreters.batching:primitive_batchers",
    ],
)
def test_it_exists(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("field", ["avals_in", "avals_out", "tokens_in", "platforms"])
def test_fields_of_a_lowering_context(field):
    assert field in {each.name for each in dataclasses.fields(mlir.LoweringRuleContext)}


def test_the_platforms_of_a_module():
    assert "module_context" in {each.name for each in dataclasses.fields(mlir.LoweringRuleContext)}
    assert "platforms" in {each.name for each in dataclasses.fields(mlir.ModuleContext)}


def test_bdim_at_front():
    assert _compat.batch_axis_first(jnp.ones((2, 3)), 1, 3).shape == (3, 2)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_the_marks_of_donated_arguments(donated):
    text = jax.jit(hvd.allreduce, donate_argnums=donated).lower(jnp.ones(2)).as_text()
    assert ("output_operand_alias<" in text) == bool(donated)


def test_a_collective_leaves_a_runtime_token():
    jax.jit(hvd.allreduce)(jnp.ones(2))
    assert _compat._EFFECT in _compat.dispatch.runtime_tokens.current_tokens
    _compat.await_token()


def test_the_modules_of_optaxs_transformations():
    clip = optax.clip(1.0).update
    private = optax.contrib.differentially_private_aggregate(1.0, 1.0, 0).update
    assert _compat.clips_without_privacy([clip])
    assert not _compat.clips_without_privacy([clip, private])


def test_tracers_of_grad_have_a_primal():
    seen = []

    def note(x):
        seen.append(_compat.is_differentiated(x))
        return x

    jax.jit(lambda x: jax.grad(note)(note(x)))(1.0)
    assert seen == [False, True]


def test_named_results_are_seen_in_every_call(monkeypatch):
    monkeypatch.setattr(_compat.pjit, "_pjit_call_impl_python", _compat.pjit._pjit_call_impl_python)
    seen = []
    _compat.watch_named_results("ours", list, lambda names, got: seen.append([*names, *got]))
    step = jax.jit(lambda x: (x + 1, checkpoint_name(hvd.allreduce(x), "ours")))
    step(1.0), step(2.0)
    assert seen == [["ours", 1], ["ours", 2]]
