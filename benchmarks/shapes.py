"""The shapes of two well-known models' gradients."""

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    """161 tensors, 102 MB."""
    kernels = [(7, 7, 3, 64)]
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        kernels.append((1, 1, inputs, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, inputs, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            inputs = 4 * width
    normalised = [shape for kernel in kernels for shape in (kernel, kernel[3:], kernel[3:])]
    return [*normalised, (2048, 1000), (1000,)]


def bert() -> list[Shape]:
    """BERT-base: 199 tensors, 438 MB."""

    def dense(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm = [(768,), (768,)]
    block = [*dense(768, 768) * 4, *norm, *dense(768, 3072), *dense(3072, 768), *norm]
    return [(30522, 768), (512, 768), (2, 768), *norm, *block * 12, *dense(768, 768)]


LISTS = {"ResNet-50": resnet50(), "BERT": bert()}
