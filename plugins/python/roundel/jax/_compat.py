"""Every private API of JAX that Roundel uses. ranks_jax/test_jax_compat.py has a test for each.

Nearly all are needed to declare an ordered effect, which has no public API. `_order` says why
Roundel needs one.
"""

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.extend.core
from jax._src import core, dispatch, effects, pjit
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching

from roundel.common._types import Function

_Value: TypeAlias = "ir.Value[ir.Type]"

batching_rules = batching.primitive_batchers
batch_axis_first = batching.bdim_at_front


class _CollectiveEffect(core.Effect):
    def __repr__(self) -> str:
        return "Roundel"


_EFFECT = _CollectiveEffect()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _kinds.add_type(_CollectiveEffect)


def _must_stay(operand: _Value) -> bool:
    """Whether the operand is an undonated argument of `main`, which XLA may not overwrite."""
    try:
        argument: ir.BlockArgument[ir.Type] = ir.BlockArgument(operand)
        attributes = argument.owner.owner.attributes
        is_outermost = ir.StringAttr(attributes["sym_name"]).value == "main"
    except (ValueError, KeyError):
        return False
    own = (
        ir.ArrayAttr(attributes["arg_attrs"])[argument.arg_number]
        if "arg_attrs" in attributes
        else ""
    )
    return is_outermost and not re.search("aliasing_output|buffer_donor", str(own))


def _is_for_gpu(context: mlir.LoweringRuleContext) -> bool:
    return tuple(context.platforms or context.module_context.platforms) == ("cuda",)


def _unfused(values: Iterable[_Value]) -> list[_Value]:
    """Keeps XLA's GPU compiler from fusing a call with the slices around it.

    The compiler aborts if such a fusion contains a token. Each value gets its own barrier, since
    the compiler would optimize through a shared one.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def ordered_call(
    target: str,
    results: Function,
    attributes: Callable[..., dict[str, str]],
    works_in_place: Callable[..., bool],
    instead_on_gpu: Callable[..., Function | None] = lambda *_, **__: None,
) -> jax.extend.core.Primitive:
    """Makes a primitive that calls the handler `target`. The callbacks get its parameters.

    `results` and `instead_on_gpu` get the inputs' types too. The latter may return a function to
    trace in place of the call, whose last argument and last result are the token.
    """
    primitive = jax.extend.core.Primitive(target)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *a, **params: (results(*a, **params), {_EFFECT}))

    def one_call(operands: Iterable[_Value], **params: object) -> Function:
        # Work in place where XLA allows it, since new memory costs more than the operation. Do not
        # alias an operand that must stay: XLA would copy it first.
        reused = enumerate(operands if works_in_place(**params) else ())
        aliases = {index: index for index, operand in reused if not _must_stay(operand)}
        rule = jax.ffi.ffi_lowering(target, has_side_effect=True, operand_output_aliases=aliases)
        return functools.partial(rule, **attributes(**params))

    def lower(
        context: mlir.LoweringRuleContext, *operands: _Value, **params: object
    ) -> list[_Value]:
        with_token = context.replace(
            avals_in=[*context.avals_in, core.abstract_token],
            avals_out=[*context.avals_out, core.abstract_token],
        )
        is_for_gpu = _is_for_gpu(context)
        instead = instead_on_gpu(*context.avals_in, **params) if is_for_gpu else None
        rule = one_call(operands, **params) if instead is None else mlir.lower_fun(instead)
        keep = _unfused if is_for_gpu else list
        *outputs, token = rule(with_token, *keep(operands), context.tokens_in.get(_EFFECT))
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
        return keep(outputs)

    # JAX lowers a cached rule inside a separate function, where _must_stay would not work.
    caches = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if caches else {}
    mlir.register_lowering(primitive, lower, **options)
    return primitive


def await_token() -> None:
    """Waits for the last ordered call. If that failed, drops its token, which fails later calls."""
    tokens = dispatch.runtime_tokens
    if _EFFECT not in tokens.current_tokens:
        return
    try:
        tokens.current_tokens[_EFFECT].block_until_ready()
    except Exception:
        del tokens.current_tokens[_EFFECT]
        tokens.output_runtime_tokens.clear()
        raise


def _names_of_results(jaxpr: jax.extend.core.Jaxpr) -> list[str]:
    """For each result, the name that `checkpoint_name` has given it, also in a call or a loop."""
    names: dict[int, str] = {}
    for equation in jaxpr.eqns:
        kind, params = equation.primitive.name, equation.params
        if kind == "name":
            names[id(equation.outvars[0])] = params["name"]
        elif kind in ("jit", "pjit", "scan", "while") and equation.effects:
            inner = _names_of_results(params["body_jaxpr" if kind == "while" else "jaxpr"].jaxpr)
            names.update(zip(map(id, equation.outvars), inner, strict=True))
    return [names.get(id(result), "") for result in jaxpr.outvars]


def watch_named_results(prefix: str, before: Function, after: Function) -> None:
    """Calls `before(names)` and `after(names, arrays)` around each compiled function whose results
    have names with this prefix. One with a collective is dispatched from Python in every call."""
    own = pjit._pjit_call_impl_python
    known: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()

    def call(*args: object, jaxpr: Any, **params: Any) -> Any:
        if not jaxpr.effects:
            return own(*args, jaxpr=jaxpr, **params)
        if (names := known.get(jaxpr)) is None:
            every = enumerate(_names_of_results(jaxpr.jaxpr))
            names = known[jaxpr] = {i: name for i, name in every if name.startswith(prefix)}
        before(names.values())
        results = own(*args, jaxpr=jaxpr, **params)
        after(names.values(), [results[0][index] for index in names])
        return results

    pjit._pjit_call_impl_python = call


def is_differentiated(value: object) -> bool:
    """Whether it is a value of a forward pass that `jax.grad` is tracing."""
    return isinstance(value, jax.core.Tracer) and hasattr(value, "primal")


def clips_without_privacy(updates: Iterable[object]) -> bool:
    """Whether Optax's update functions clip without adding differential privacy.

    Only the names of their private modules show that.
    """
    modules = {str(getattr(update, "__module__", "")).split(".")[-1] for update in updates}
    return "_clipping" in modules and "_privacy" not in modules
