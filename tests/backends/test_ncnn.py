"""Tests of the ncnn import and export, compared with the ncnn package itself."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nets import Net, command, run_model, sqnr

import quantkit
from quantkit import QuantkitError
from quantkit.backends.importing import read_model

ncnn = pytest.importorskip("ncnn", reason="needs `make ncnn`")
needs_pnnx = pytest.mark.skipif(not find_spec("pnnx"), reason="needs `make ncnn`")
SHAPE = (1, 8, 9, 10)
X = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)


def write(lines, arrays=(), name="net"):
    """Write a model. In `arrays`, a count means untagged floats; (count, type), a tagged weight."""
    lines = ["Input data 0 1 data", *lines]
    blobs = sum(int(line.split()[3]) for line in lines)
    Path(f"{name}.param").write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))
    rng, content = np.random.default_rng(1), b""
    for item in arrays:
        if isinstance(item, int):
            content += rng.uniform(0.5, 1, item).astype("f").tobytes()
        else:
            values = rng.normal(0, 0.2, item[0]).astype(item[1]).tobytes()
            content += (0x01306B47 * (item[1] == "e")).to_bytes(4, "little")
            content += values + bytes(-len(values) % 4)
    Path(f"{name}.bin").write_bytes(content)
    return Path(f"{name}.param")


def in_ncnn(param, x, outputs):
    net = ncnn.Net()
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    assert net.load_param(str(param)) == net.load_model(str(Path(param).with_suffix(".bin"))) == 0
    extractor = net.create_extractor()
    extractor.input(net.input_names()[0], ncnn.Mat(x[0]).clone())
    return [np.array(extractor.extract(name)[1]) for name in outputs]


def assert_matches_ncnn(param):
    network = read_model(param, {"": SHAPE})
    ours = run_model(network, {"data": X})
    for actual, wanted in zip(ours, in_ncnn(param, X, network.outputs), strict=True):
        assert actual.shape == (1, *wanted.shape)
        assert np.abs(actual - wanted).max() < 1e-4 * max(np.abs(wanted).max(), 1)


SINGLE = """
    Convolution 0=5 1=3 11=2 3=2 13=1 2=1 12=2 4=1 14=2 15=0 16=1 5=1 6=240 | 240e 5
    Convolution 0=4 1=2 3=2 4=-233 6=128 9=1 | 128f
    Convolution 0=4 1=2 3=2 4=-234 6=128 9=2 -23310=1,0.1 | 128f
    Convolution 0=4 1=3 4=1 18=0.5 6=288 9=3 -23310=2,0.0,0.6 | 288f
    Convolution 0=3 1=1 6=24 9=4 | 24f
    Convolution 0=3 1=1 6=24 9=5 | 24f
    Convolution 0=3 1=1 6=24 9=6 10=0.166667,0.5 | 24f
    ConvolutionDepthWise 0=8 1=3 4=1 5=1 6=72 7=8 | 72f 8
    ConvolutionDepthWise 0=6 1=1 6=24 7=2 | 24f
    Deconvolution 0=3 1=3 3=2 4=1 18=1 5=1 6=216 9=1 | 216f 3
    DeconvolutionDepthWise 0=6 1=2 3=2 6=96 7=2 | 96f
    InnerProduct 0=5 1=1 2=3600 9=1 | 3600e 5
    BatchNorm 0=8 1=0.001 | 8 8 8 8
    Scale 0=8 1=1 | 8 8
    Bias 0=8 | 8
    PReLU 0=8 | 8
    Pooling 1=3 2=2
    Pooling 1=3 11=2 2=2 3=1 13=0 5=1
    Pooling 1=3 2=2 5=2
    Pooling 0=1 1=3 2=2 3=1
    Pooling 0=1 1=3 2=2 3=1 6=1
    Pooling 0=1 1=3 2=2 5=3
    Pooling 0=1 4=1
    Pooling 0=0 4=1
    Pooling 0=1 7=1 8=5 18=3
    Crop -23309=1,2 -23310=1,6 -23311=1,0
    Crop -23309=2,-4,1 -23310=2,2147483647,-1 -23311=2,-1,1
    Crop -23309=1,4 -23310=1,-233 -23311=1,0
    Crop 0=1 1=2 2=3 3=4 4=-233 5=2
    Crop 0=1 3=-233 4=-233 5=-233 6=2 7=1
    ShuffleChannel 0=2
    ShuffleChannel 0=2 1=1
    Interp 0=1 1=2.0 2=3.0
    Interp 0=1 3=13 4=7
    Interp 0=2 1=2.0 2=2.0
    Interp 0=2 1=0.5 2=0.5
    Interp 0=2 1=1.5 2=0.75
    Interp 0=1 1=1.5 2=0.75
    Interp 0=2 3=5 4=17 6=1
    Interp 0=3 1=2.0 2=2.0
    Reshape 0=-1 1=8
    Reshape 0=0 1=-1 2=4
    Reshape 0=5 1=2 11=9 2=8
    Flatten
    ExpandDims -23303=1,1
    Padding 0=1 1=2 2=0 3=3 5=0.5
    Padding 0=1 1=1 2=2 3=2 4=2
    Padding 7=1 8=3
    PixelShuffle 0=2
    PixelShuffle 0=2 1=1
    Reduction 0=3 1=0 -23303=2,1,2 4=1 5=1
    Reduction 0=0 1=0 2=0.5 -23303=1,0 5=1
    Reduction 0=4
    Softmax 0=0 1=1
    Softmax 0=-1 1=1
    ReLU 0=0.2
    Clip 0=-0.5 1=0.7
    Dropout 0=0.5
    Dropout
    Noop
    ELU 0=0.3
    GELU
    GELU 0=1
    HardSigmoid
    HardSwish 0=0.166667
    BinaryOp 0=7 1=1 2=2.0
    BinaryOp 0=3 1=1 2=2.0
    UnaryOp 0=4
    UnaryOp 0=7
""".strip().split("\n")
SINGLE += [f"Permute 0={order}" for order in range(1, 6)]
SINGLE += ["AbsVal", "Mish", "Sigmoid", "Softplus", "Swish", "TanH"]


@pytest.mark.parametrize("case", [" ".join(case.split()) for case in SINGLE])
def test_a_layer(case):
    (kind, *keys), sizes = (part.split() for part in f"{case}|".split("|")[:2])
    arrays = [int(size) if size.isdigit() else (int(size[:-1]), size[-1]) for size in sizes]
    assert_matches_ncnn(write([" ".join([kind, "layer 1 1 data out", *keys])], arrays))


FORK = "Split fork 1 2 data a b"
SEVERAL = {
    "slices": ["Slice s 1 3 data a b c -23300=3,2,-233,-233", "Concat j 2 1 c a out"],
    "slices by position": ["Slice s 1 2 data a b -23302=1,-3 1=2"],
    "squeeze and excite": [FORK, "Pooling p 1 1 a c 0=1 4=1", "BinaryOp m 2 1 b c out 0=2"],
    "eltwise": [FORK, "TanH t 1 1 a c", "Eltwise e 2 1 b c out 0=1 -23301=2,2.0,-1.0"],
    "resize like another": [FORK, "Pooling p 1 1 a c 1=2 2=2", "Interp i 2 1 c b out 0=2 5=1"],
    "crop like another": [FORK, "Pooling p 1 1 a c 1=2 2=2", "Crop i 2 1 b c out 0=1 1=2"],
    "five axes": ["Reshape r 1 1 data a 0=5 1=2 11=9 2=8", "Permute p 1 1 a out 0=14"],
    "squeeze": ["Pooling p 1 1 data a 7=1 8=1", "Squeeze s 1 1 a out -23303=2,1,2"],
    "reorg": ["Crop c 1 1 data a 9=1, 10=9, 11=1,", "Reorg r 1 1 a out 0=2"],
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_layers(name):
    assert_matches_ncnn(write(SEVERAL[name]))


def test_constants_and_one_dimension():
    lines = ["MemoryData m 0 1 m 0=8", "BinaryOp s 2 1 data m a 0=1", "Reshape r 1 1 a b 0=-1 1=8"]
    lines += ["Convolution1D c 1 1 b c 0=4 1=3 4=1 6=96", "InnerProduct i 1 1 c out 0=3 1=1 2=270"]
    assert_matches_ncnn(write(lines, [8, (96, "f"), (270, "f"), 3]))


def shuffle_net(blocks=13):
    """Write a model whose blocks split channels with two Crops, as one NanoDet export does.

    Like that export, its layers have shape hints.
    """
    lines, arrays, x = [], [], "data"
    for i in range(blocks):
        hint = "-23330=4,3,10,9,4"
        lines += [
            f"Split fork{i} 1 2 {x} a{i} b{i} -23330=8,3,10,9,8,3,10,9,8",
            f"Crop left{i} 1 1 a{i} l{i} {hint} -23309=1,0 -23310=1,4 -23311=1,0",
            f"Crop right{i} 1 1 b{i} r{i} {hint} -23309=1,4 -23310=1,8 -23311=1,0",
            f"Convolution pw{i} 1 1 r{i} p{i} {hint} 0=4 1=1 5=1 6=16 9=2 -23310=1,1.000000e-01",
            f"ConvolutionDepthWise dw{i} 1 1 p{i} d{i} {hint} 0=4 1=3 4=1 6=36 7=4",
            f"BatchNorm norm{i} 1 1 d{i} n{i} 0=4",
            f"Concat join{i} 2 1 l{i} n{i} j{i}",
            f"ShuffleChannel shuffle{i} 1 1 j{i} s{i} 0=2",
        ]
        arrays, x = [*arrays, (16, "e"), 4, (36, "f"), 4, 4, 4, 4], f"s{i}"
    lines += [f"ConvolutionDepthWise grouped 1 1 {x} g 0=4 1=1 6=16 7=2"]
    return write(
        [*lines, "InnerProduct head 1 1 g out 0=64 2=23040"], [*arrays, (16, "f"), (23040, "f")]
    )


def test_26_crops_with_shape_hints():
    assert_matches_ncnn(shuffle_net())


def feeds(count=16):
    return np.random.default_rng(2).normal(size=(count, *SHAPE[1:])).astype(np.float32)


def test_from_param_to_int8_with_the_same_names():
    param = shuffle_net(3)
    np.save("samples.npy", feeds())
    run = quantkit.calibrate(param, "samples.npy", input_shape=SHAPE, target="ncnn", holdout=2)
    assert [layer.float_reason for layer in run.report.layers] == [None] * 8
    before = param.read_text()
    [exact] = in_ncnn(param, X, ["out"])
    for file in (param, param.with_suffix(".bin")):
        file.unlink()
    assert command("export", "quantkit-out", "--format", "ncnn").returncode == 0
    after = Path("quantkit-out/ncnn/model.param").read_text()
    assert [line.split()[:6] for line in after.splitlines()] == [
        line.split()[:6] for line in before.splitlines()
    ]
    assert (after.count(" 8=2"), after.count(" 8=1")) == (4, 4)
    [actual] = in_ncnn("quantkit-out/ncnn/model.param", X, ["out"])
    assert 25 < sqnr(exact, actual) < sqnr(run_model(run.model_path, {"data": X})[0][0], actual)
    rows = {
        row.split()[0]: row.split()[1:]
        for row in Path("quantkit-out/ncnn/model.table").read_text().splitlines()
    }
    assert [len(rows[name]) for name in ("pw0_param_0", "grouped_param_0", "head")] == [4, 2, 1]
    assert float(rows["pw0"][0]) == pytest.approx(1 / run.encodings.tensors["r0"].scale)


@needs_pnnx
def test_from_onnx_through_pnnx_with_a_layer_in_float():
    net = Net(SHAPE)
    first = net.swish(net.conv(net.x, 8, 8, gains=np.geomspace(0.1, 2, 8)))
    second = net.op("Relu", net.conv(net.conv(first, 8, 8, out="kept"), 8, 8, group=8))
    pooled = net.op("Flatten", net.op("MaxPool", net.op("Add", first, second), kernel_shape=[8, 8]))
    net.op("MatMul", pooled, net.weights(48, 20), out="y")
    run = quantkit.calibrate(net.save(), feeds(), target="ncnn", keep_float="kept_node")
    result = quantkit.export(run, "NCNN", out="elsewhere")
    assert result
    assert len(result.checks) == 1
    assert Path("elsewhere/model.param").read_text().count(" 8=") == 3
    [actual] = in_ncnn("elsewhere/model.param", X, ["out0"])
    assert sqnr(run_model(run.model_path, {"x": X})[0][0], actual) > 40


def test_compare_and_inspect_even_without_the_weights():
    param = shuffle_net(1)
    run = quantkit.calibrate(param, feeds(4), input_shape=SHAPE, effort="fast")
    assert quantkit.compare(param, run.model_path, feeds(2)).parting is None
    param.with_suffix(".bin").unlink()
    assert quantkit.inspect(param, input_shape=SHAPE).operators["Conv"] == 3
    with pytest.raises(QuantkitError, match=r"net\.bin: no such file"):
        quantkit.calibrate(param, feeds(4))


def test_the_input_is_an_image_of_any_size_unless_the_file_says():
    param = write(
        ["Convolution c 1 1 data a 0=4 1=3 6=108", "Pooling p 1 1 a b 1=2 2=2"], [(108, "f")]
    )
    assert quantkit.inspect(param).inputs[0].shape == [1, 3, None, None]
    param.write_text(param.read_text().replace("0 1 data", "0 1 data 0=20 1=10 2=3"))
    assert quantkit.inspect(param).outputs[0].shape == [1, 4, 4, 9]


@pytest.mark.parametrize(
    ("line", "arrays", "message"),
    [
        ("YoloDetectionOutput y 1 1 data out", [], r"net\.param:4: YoloDetectionOutput 'y'.* type"),
        ("ReLU r 1 1 data out 7=3", [], "cannot read its key 7"),
        ("ReLU r 1 1 nothing out", [], "makes the blob 'nothing'"),
        ("ReLU r 1 1 data", [], r"net\.param:4: this is not a layer"),
        ("Convolution c 1 1 data out 0=1 1=1 6=8", [(4, "f")], "ends before its weights"),
        ("Convolution c 1 1 data out 0=1 1=1 6=8", [(9, "f")], "4 bytes are left over"),
        ("Convolution c 1 1 data out 0=1 1=1 6=8 8=2", [(8, "f")], "already quantized"),
        ("Convolution c 1 1 data out 0=1 1=1 6=7", [(7, "f")], "expects 7 channels"),
    ],
)
def test_a_bad_model_is_refused_by_name_and_line(line, arrays, message):
    with pytest.raises(QuantkitError, match=message):
        read_model(write([line], arrays), {"": SHAPE})


NUMBERS = ["0", "1", "2", "-1", "-233", "3", "7", "1e9", "2147483647", "0.5", "inf", "nan", "", "x"]
setting = st.builds(
    "{}={}".format,
    st.sampled_from([*range(12), -23300, -23303, -23309, -23310, -23311]),
    st.lists(st.sampled_from(NUMBERS), min_size=1, max_size=3).map(",".join),
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(SINGLE),
    st.sampled_from(["1 1 data out"] * 4 + ["2 1 data data out", "1 2 data a b", "0 1 out", "9"]),
    st.lists(setting | st.text(max_size=4), max_size=3),
    st.sampled_from([{}, {"": SHAPE}, {"": (1, 8)}]),
)
def test_any_line_gives_a_graph_or_our_error(case, blobs, more, shapes):
    kind, *keys = case.split("|")[0].split()
    line = " ".join([kind, "name", blobs, *keys, *more])
    Path("net.param").write_bytes(
        f"7767517\n2 2\nInput in 0 1 data\n{line}".encode(errors="replace")
    )
    Path("net.bin").unlink(missing_ok=True)
    with suppress(QuantkitError):
        assert read_model(Path("net.param"), shapes, needs_weights=False).outputs
