"""Write a torch network as ONNX, in float32 or int8."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from torch import nn

from ..errors import UserError, first_line
from ..models import onnx_session  # noqa: F401  (it switches telemetry off before the library loads)

INPUT = "pictures"
OPSET = 17
QUANTISED = ("Conv", "Add", "Relu", "MaxPool", "AveragePool")


def write_onnx(
    network: nn.Module,
    example: np.ndarray,
    outputs: Sequence[str],
    path: Path,
    *,
    any_batch: bool,
    any_shape: bool = False,
) -> None:
    """Trace `network` on `example` and write it as ONNX. `any_batch` and `any_shape` make those axes dynamic."""
    axes = {name: {0: "batch"} for name in (INPUT, *outputs)} if any_batch else {}
    if any_shape:
        axes[INPUT] = axes.get(INPUT, {}) | {2: "height", 3: "width"}
    try:
        with _quietly(), torch.no_grad():
            torch.onnx.export(
                network.eval(),
                (torch.from_numpy(example),),
                str(path),
                input_names=[INPUT],
                output_names=list(outputs),
                dynamic_axes=axes or None,
                opset_version=OPSET,
                dynamo=False,  # the tracer takes seconds, and needs no further package
            )
    except RuntimeError as error:
        raise UserError(f"This network cannot be written as ONNX: {first_line(error)}") from None


def quantise(path: Path, batches: Sequence[np.ndarray], chosen: Callable[[str], bool] = lambda name: True) -> None:
    """Quantise the convolutions whose names `chosen` accepts to int8, in place, with ranges measured on `batches`.

    Weights get 7 bits: with 8, sums overflow on x86 processors without VNNI, and results depend on the machine.
    """
    from onnxruntime import quantization

    feeds = ({INPUT: batch} for batch in batches)

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    with _quietly(), TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared.onnx")
        quantization.quant_pre_process(path, prepared, skip_symbolic_shape=True)
        nodes = list(onnx.load(prepared).graph.node)
        # The layers after the last convolution stay in float: they are cheap, and would lose the most accuracy.
        last = max((index for index, node in enumerate(nodes) if node.op_type == "Conv"), default=-1)
        names = [node.name for node in nodes[: last + 1] if node.op_type in QUANTISED and chosen(node.name)]
        if not names:
            raise UserError("This network has no convolutions to turn into int8. Add --float.")
        quantization.quantize_static(
            prepared,
            path,
            Calibration(),
            nodes_to_quantize=names,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )


def quantise_transformer(path: Path, chosen: Callable[[str], bool]) -> None:
    """Quantise the linear layers whose names `chosen` accepts to int8, in place.

    Ranges are measured on each input, as a transformer's few huge activations would spoil fixed ones.
    """
    from onnxruntime import quantization

    network = onnx.load(path)
    names = [node.name for node in network.graph.node if node.op_type == "MatMul" and chosen(node.name)]
    with _quietly():
        quantization.quantize_dynamic(
            network, path, ["MatMul"], nodes_to_quantize=names, per_channel=True, reduce_range=True
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the warnings and log messages of torch and onnxruntime, which are meant for programmers."""
    logging.getLogger().addHandler(silence := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.getLogger().removeHandler(silence)
