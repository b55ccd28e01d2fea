"""Writes the StableHLO of one custom call, whose shapes XLA fills in when it compiles."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from roundel.common._plugins.xla_handlers import DONE, START

_ELEMENTS = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}


class TensorType(NamedTuple):
    dtype: str
    dimensions: int

    def __str__(self) -> str:
        if self.dtype not in _ELEMENTS:
            raise TypeError(f"Roundel's collectives have no {self.dtype}")
        return f"tensor<{'?x' * self.dimensions}{_ELEMENTS[self.dtype]}>"


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\{byte:02X}" for byte in text.encode()) + '"'


def _row_major(kinds: Iterable[TensorType]) -> str:
    """Returns row-major layouts, since XLA would otherwise choose its own."""
    orders = [list(reversed(range(kind.dimensions))) for kind in kinds]
    return ", ".join(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in orders)


def _shape_of(template: str, kind: TensorType, shape: str) -> list[str]:
    """Lines that define `shape` as all dimensions of the template but its first."""
    parts = [f"{shape}_{axis}" for axis in range(1, kind.dimensions)]
    if not parts:
        return [f"{shape} = stablehlo.constant dense<> : tensor<0xi32>"]
    lines = []
    for axis, part in enumerate(parts, 1):
        lines += [
            f"{part}_size = stablehlo.get_dimension_size {template}, dim = {axis}"
            f" : ({kind}) -> tensor<i32>",
            f"{part} = stablehlo.reshape {part}_size : (tensor<i32>) -> tensor<1xi32>",
        ]
    types = ", ".join(["tensor<1xi32>"] * len(parts))
    joined = f"stablehlo.concatenate {', '.join(parts)}, dim = 0"
    return [*lines, f"{shape} = {joined} : ({types}) -> tensor<{len(parts)}xi32>"]


def _aliases(count: int) -> str:
    """Returns the attributes that put each of the first results into its operand's buffer."""
    return ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], "
        f"operand_index = {index}, operand_tuple_indices = []>"
        for index in range(count)
    )


def _barriers(values: Mapping[str, object]) -> tuple[list[str], list[str]]:
    """Returns lines that pass each value through a barrier, and the new values' names."""
    lines = [f"{v}_kept = stablehlo.optimization_barrier {v} : {t}" for v, t in values.items()]
    return lines, [f"{name}_kept" for name in values]


def custom_call(
    target: str,
    attributes: Mapping[str, str],
    inputs: Sequence[TensorType],
    results: Sequence[TensorType],
) -> str:
    """Returns the module's text.

    It takes the inputs, and then for each result an empty bool tensor of the shape [0, *result].
    """
    arguments = {f"%input{index}": kind for index, kind in enumerate(inputs)}
    outputs = {f"%result{index}": kind for index, kind in enumerate(results)}
    # XLA would fuse slices into a start or a done, which would then see different buffers.
    lines, given = _barriers(arguments) if target == START else ([], list(arguments))
    last_lines, returned = _barriers(outputs) if target == DONE else ([], list(outputs))
    in_place = len(results) - 1 if target in (START, DONE) else 0
    operands: dict[str, object] = dict(zip(given, inputs, strict=True))
    for index, result in enumerate(results):
        template, shape = f"%template{index}", f"%shape{index}"
        arguments[template] = TensorType("bool", result.dimensions + 1)
        operands[shape] = f"tensor<{result.dimensions}xi32>"
        lines += _shape_of(template, arguments[template], shape)
    types = ", ".join(map(str, results))
    config = ", ".join(f"{key} = {_quoted(value)}" for key, value in attributes.items())
    positions = list(range(len(inputs), len(operands)))
    body, ending = "\n".join(lines), "\n".join(last_lines)
    return f"""module attributes {{jax.uses_shape_polymorphism = true}} {{
func.func public @main({", ".join(f"{name}: {kind}" for name, kind in arguments.items())})
    -> ({types}) {{
{body}
{", ".join(outputs)} = stablehlo.custom_call @{target}({", ".join(operands)}) {{
    api_version = 4 : i32, has_side_effect = true, backend_config = {{{config}}},
    operand_layouts = [{_row_major([*inputs, *[TensorType("int32", 1)] * len(results)])}],
    result_layouts = [{_row_major(results)}],
    output_operand_aliases = [{_aliases(in_place)}],
    indices_of_shape_operands = dense<{positions}> : tensor<{len(positions)}xi64>
}} : ({", ".join(map(str, operands.values()))}) -> ({types})
{ending}
return {", ".join(returned)} : {types}
}}}}"""
