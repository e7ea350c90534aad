"""Build the benchmark's models and photographs into build/models/. Existing files are kept.

The ResNets have trained weights, downloaded from Hugging Face. `mobilenetv2` has MobileNetV2's
layers with seeded weights, so it classifies nothing.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from runtime import onnxruntime

FOLDER = Path(__file__).resolve().parents[1] / "build" / "models"
FORMS = ("float", "qdq", "qoperator")
SIDE = 224
PHOTOGRAPHS = {
    "calibration": (
        "astronaut.png",
        "brick.png",
        "coffee.png",
        "coins.png",
        "grass.png",
        "hubble_deep_field.jpg",
        "ihc.png",
        "retina.jpg",
    ),
    "held-out": ("chelsea.png", "motorcycle_left.png", "rocket.jpg", "camera.png"),
}


def _cached(name: str, write: Callable[[Path], object]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            write(Path(scratch, name))
            Path(scratch, name).replace(path)
    return path


def _photograph(name: str) -> np.ndarray:
    """The central square of an image that scikit-image ships, normalised as for ImageNet."""
    import skimage
    from PIL import Image, ImageOps

    image = Image.open(Path(skimage.data.data_dir, name)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(image, (SIDE, SIDE))) / 255
    normalised = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return normalised.transpose(2, 0, 1).astype(np.float32, order="C")


def photographs(split: str) -> Path:
    """An .npz file whose array `x` is a batch of the photographs of `split`."""
    return _cached(
        f"{split}.npz", lambda path: np.savez(path, x=[*map(_photograph, PHOTOGRAPHS[split])])
    )


class Network:
    """A float classifier under construction. Each layer's result has the layer's name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}

    def add(self, op: str, name: str, *operands: Any, **attributes: Any) -> str:
        """Append a node. An operand is a value's name, or a constant."""
        inputs = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(operands)]
        for label, operand in zip(inputs, operands, strict=True):
            if not isinstance(operand, str):
                self.weights[label] = np.asarray(operand, np.float32)
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, name: str, x: str, w: np.ndarray, bias: Any, stride: int, group: int = 1) -> str:
        pads = [w.shape[-1] // 2] * 4
        return self.add("Conv", name, x, w, bias, strides=[stride] * 2, pads=pads, group=group)

    def classify(self, x: str, w: np.ndarray, bias: np.ndarray) -> onnx.ModelProto:
        features = self.add("Flatten", "flatten", self.add("GlobalAveragePool", "pool", x))
        self.add("Gemm", "logits", features, w, bias, transB=1)
        return self.model({"x": ["batch", 3, SIDE, SIDE]}, ["batch", len(w)])

    def model(self, inputs: dict[str, Any], shape: Any = None) -> onnx.ModelProto:
        def port(name: str, shape: Any) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        graph = helper.make_graph(
            self.nodes,
            "main",
            [port(*item) for item in inputs.items()],
            [port(self.nodes[-1].name, shape)],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def resnet(repository: str) -> onnx.ModelProto:
    """A timm ResNet of any depth, with batch normalisation folded into its convolutions."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    state = load_file(hf_hub_download(repository, "model.safetensors"))
    net = Network()

    def conv(name: str, norm: str, x: str, stride: int) -> str:
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        return net.conv(name, x, state[f"{name}.weight"] * gain[:, None, None, None], bias, stride)

    def block(name: str, x: str, stride: int) -> str:
        depth = 3 if f"{name}.conv3.weight" in state else 2
        y = x
        for i in range(1, depth + 1):
            y = conv(f"{name}.conv{i}", f"{name}.bn{i}", y, stride if i == depth - 1 else 1)
            y = net.add("Relu", f"{name}.relu{i}", y) if i < depth else y
        if f"{name}.downsample.0.weight" in state:
            x = conv(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        return net.add("Relu", f"{name}.relu", net.add("Add", f"{name}.add", y, x))

    x = net.add("Relu", "relu", conv("conv1", "bn1", "x", 2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in sorted({".".join(key.split(".")[:2]) for key in state if key.startswith("layer")}):
        x = block(name, x, 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1)
    return net.classify(x, state["fc.weight"], state["fc.bias"])


class SeededNetwork(Network):
    """Follows the calibration photographs, to scale each channel as batch normalisation would.

    Without that, seeded weights leave nothing of the input after a few layers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.values = {"x": np.load(photographs("calibration"))["x"]}

    def evaluate(self, layer: Network) -> np.ndarray:
        feeds = {name: self.values[name] for name in layer.nodes[0].input if name in self.values}
        model = layer.model({name: value.shape for name, value in feeds.items()})
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]

    def add(self, op: str, name: str, *operands: Any, **attributes: Any) -> str:
        (layer := Network()).add(op, name, *operands, **attributes)
        self.values[name] = self.evaluate(layer)
        return super().add(op, name, *operands, **attributes)

    def normalised(
        self, name: str, x: str, channels: int, kernel: int, stride: int = 1, gain: float = 1.0
    ) -> str:
        """A convolution whose channels have a deviation near `gain`."""
        inputs = self.values[x].shape[1]
        group = inputs if kernel > 1 and inputs == channels else 1
        # Zero-mean spatial filters would suppress smooth images and amplify rounding noise.
        w = self.rng.normal(float(group > 1), 1, (channels, inputs // group, kernel, kernel))
        (trial := Network()).conv(name, x, w, np.zeros(channels), stride, group)
        y = self.evaluate(trial)
        factor = gain * self.rng.uniform(0.7, 1.3, channels) / y.std((0, 2, 3))
        bias = gain * self.rng.uniform(0.5, 2, channels) - y.mean((0, 2, 3)) * factor
        return self.conv(name, x, w * factor[:, None, None, None], bias, stride, group)


def mobilenet_v2() -> onnx.ModelProto:
    net = SeededNetwork()

    def activated(name: str, *layer: Any) -> str:
        return net.add("Clip", f"{name}.relu6", net.normalised(name, *layer), 0, 6)

    x, width = activated("stem", "x", 32, 3, 2), 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for stage, (channels, blocks, stride) in enumerate(stages):
        for index in range(blocks):
            name, hidden = f"stage{stage}.{index}", width * (6 if stage else 1)
            y = activated(f"{name}.expand", x, hidden, 1) if stage else x
            y = activated(f"{name}.depthwise", y, hidden, 3, 1 if index else stride)
            y = net.normalised(f"{name}.project", y, channels, 1, gain=0.3 if index else 1.0)
            x, width = net.add("Add", f"{name}.add", x, y) if index else y, channels
    x = activated("head", x, 1280, 1)
    w = net.rng.normal(0, 1280**-0.5, (1000, 1280))
    # Centred logits depend on the photograph; a constant part would flatter the SQNR.
    return net.classify(x, w, -w @ net.values[x].mean((0, 2, 3)))


MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet18": partial(resnet, "timm/resnet18.a1_in1k"),
    "resnet50": partial(resnet, "timm/resnet50.a1_in1k"),
    "mobilenetv2": mobilenet_v2,
}


def _quantize(name: str, form: str, path: Path) -> None:
    from onnxruntime import quantization

    batches = ({"x": x[None]} for x in np.load(photographs("calibration"))["x"])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(batches, None)

    formats = quantization.QuantFormat
    quantization.quantize_static(
        onnx.load(model(name, "float")),
        path,
        Reader(),
        quant_format=formats.QDQ if form == "qdq" else formats.QOperator,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def model(name: str, form: str) -> Path:
    """The file of one of `MODELS` in one of `FORMS`, built if it is missing."""
    if form == "float":
        return _cached(f"{name}-float.onnx", lambda path: onnx.save(MODELS[name](), path))
    return _cached(f"{name}-{form}.onnx", partial(_quantize, name, form))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    for split in PHOTOGRAPHS:
        print(photographs(split))
    for name in arguments.models:
        for form in FORMS:
            print(model(name, form), flush=True)


if __name__ == "__main__":
    main()
