"""The tensors of real models."""

from collections.abc import Iterator


def resnet50() -> Iterator[int]:
    """The sizes of its 161 parameters."""

    def convolution_and_norm(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]

    yield from convolution_and_norm(3, 64, 7)
    channels = 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(blocks):
            yield from convolution_and_norm(channels, narrow, 1)
            yield from convolution_and_norm(narrow, narrow, 3)
            yield from convolution_and_norm(narrow, wide, 1)
            if channels != wide:
                yield from convolution_and_norm(channels, wide, 1)
            channels = wide
    yield from [channels * 1000, 1000]
