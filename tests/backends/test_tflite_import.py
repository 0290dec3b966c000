"""A .tflite file as the model of each command, and what happens to files that cannot be read."""

import random
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from nets import Net, sqnr
from tflite_files import RELU, File, in_litert, table

import quantkit
from quantkit import QuantkitError
from quantkit.backends.tflite.importer import check, files, import_tflite
from quantkit.backends.tflite.importer.translation import CONVERTERS
from quantkit.graph.network import declared_shape
from quantkit.graph.session import Session
from quantkit.recipe.files import resolve

SHAPE = (1, 6, 8, 3)
FAST = {"effort": "fast", "no_report": True}


def samples(shape=SHAPE):
    return list(np.random.default_rng(0).standard_normal((8, *shape), np.float32))


def two_convs(shape=SHAPE, **declared):
    file = File(shape, **declared)
    x = file.conv(file.x, 3, 4, fusedActivationFunction=RELU)
    file.tensors[x].name = "first/Relu;first/BiasAdd;first/Conv2D"
    file.tensors[file.conv(x, 4, 2)].name = "y:0"
    return file


def ports(path):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    details = (*interpreter.get_input_details(), *interpreter.get_output_details())
    return [(port["name"], *port["shape"]) for port in details], interpreter.get_signature_list()


def codes(path):
    return [operator.code for operator in files.read_file(path).operators]


def exported(model, data, **options):
    run = quantkit.calibrate(model, data, target="tflite", **FAST, **options)
    assert quantkit.export(run, "tflite")
    return run.folder / "tflite/model.tflite"


def test_the_export_can_take_the_place_of_the_float_file():
    file = two_convs(name="serving_default_image:0")
    path = file.save(signature={file.x: "image", file.operators[-1].outputs[0]: "mask"})
    ours = exported(path, samples())

    assert ports(ours) == ports(path)
    assert codes(ours) == ["CONV_2D", "CONV_2D"]
    assert sqnr(*(in_litert(each, samples()[:1])[0] for each in (path, ours))) > 30

    comparison = quantkit.compare(path, ours, samples())
    assert [gap.name for gap in comparison.tensors] == ["y:0"]  # The others may be equalized.
    assert 30 < comparison.outputs[0].sqnr_db < 60
    inspection = quantkit.inspect(ours)
    assert inspection.quantized
    assert [layer.float_reason for layer in inspection.layers] == [None, None]


def test_ports_whose_channels_are_first_stay_so():
    file = File((1, 3, 6, 8))
    file.op("TRANSPOSE", file.conv(file.op("TRANSPOSE", file.x, [0, 2, 3, 1]), 3), [0, 3, 1, 2])
    path = file.save()
    assert [node.op for node in import_tflite(path, {}).nodes] == ["Conv"]
    assert ports(exported(path, samples((1, 3, 6, 8))))[0] == ports(path)[0]


@pytest.mark.parametrize("target", ["uint8", "rk3588"])
def test_other_targets_take_it(target):
    run = quantkit.calibrate(two_convs().save(), samples(), target=target, effort="fast")
    assert run.report.outputs[0].sqnr_db > 30
    assert not run.report.float_layers()


def test_compare_pairs_ports_that_a_converter_renamed():
    plain = File(SHAPE)
    plain.op("RELU", plain.x, out={"name": "y"})
    rounded = File(SHAPE, name="x_int8", dtype="int8", scale=1 / 16)
    rounded.op("RELU", rounded.x, out={"name": "y_int8", "dtype": "int8", "scale": 1 / 16})
    comparison = quantkit.compare(plain.save("a.tflite"), rounded.save("b.tflite"), samples())

    expected = np.maximum(samples(), 0)
    [output] = comparison.outputs
    assert output.sqnr_db == pytest.approx(sqnr(expected, np.rint(expected * 16) / 16), abs=0.1)


def test_compare_refuses_ports_of_another_shape(monkeypatch):
    monkeypatch.setattr(check, "find_spec", lambda name: None)
    first, second = two_convs().save("a.tflite"), two_convs((1, 5, 5, 3)).save("b.tflite")
    with pytest.raises(QuantkitError, match=r"b\.tflite: 'x' is \[1,6,8,3\].*\[1,5,5,3\]"):
        quantkit.compare(first, second, samples())


def test_compare_moves_the_channels_between_onnx_and_its_export():
    net = Net((1, 3, 6, 8))
    net.conv(net.x, 3, 4)
    path, data = net.save(), samples((1, 3, 6, 8))
    [output] = quantkit.compare(path, exported(path, data), data).outputs
    assert 30 < output.sqnr_db < 60


def test_sizes_that_are_dynamic_come_from_the_option():
    path = two_convs((1, 1, 1, 3), shapeSignature=[-1, -1, -1, 3]).save()
    with pytest.raises(QuantkitError, match=r"'x' is \[\?,\?,\?,3\].*--input-shape"):
        import_tflite(path, {})
    network = import_tflite(path, {"": (2, 5, 7, 3)})
    assert declared_shape(network.outputs["y:0"]) == (2, 5, 7, 2)


def test_all_unknown_operators_are_named_and_the_model_can_be_cut_before_them(caplog):
    file = two_convs()
    file.op("WHILE", file.op("TFLite_Detection_PostProcess", file.operators[-1].outputs[0]))
    with pytest.raises(QuantkitError, match="read WHILE, custom 'TFLite_Detection_PostProcess'"):
        import_tflite(file.save(), {})
    file.operators.pop()
    with pytest.raises(QuantkitError, match="give --outputs with 'y:0'"):
        import_tflite(file.save(), {})

    network = import_tflite(file.save(), {}, ["y:0", "first/Relu;first/BiasAdd;first/Conv2D"])
    shapes = {name: declared_shape(output) for name, output in network.outputs.items()}
    assert shapes == {"y:0": (1, 6, 8, 2), "first/Relu": (1, 6, 8, 4)}
    assert "not checked" not in caplog.text


def test_the_check_names_the_operator_that_is_read_wrongly(monkeypatch):
    file = File(SHAPE)
    file.conv(
        file.op(
            "LEAKY_RELU", file.conv(file.x, 3), options="LeakyRelu", alpha=0.2, out={"name": "leak"}
        )
    )
    monkeypatch.setitem(
        CONVERTERS, "LEAKY_RELU", lambda call: call.input().map("LeakyRelu", alpha=0.19)
    )
    with pytest.raises(QuantkitError, match=r"model\.tflite: LEAKY_RELU 'leak': .* from LiteRT"):
        import_tflite(file.save(), {})


def test_a_crash_of_litert_is_an_error(monkeypatch):
    Path("crash.py").write_text("import os\nos._exit(139)")
    monkeypatch.setattr(check, "SCRIPT", Path("crash.py").absolute())
    with pytest.raises(QuantkitError, match=r"model\.tflite: LiteRT cannot read it"):
        import_tflite(two_convs().save(), {})


def test_a_file_that_litert_refuses_is_read_with_a_warning(caplog):
    file = two_convs()
    file.codes[0].version = 99
    assert import_tflite(file.save(), {}).nodes
    assert "model.tflite was not checked" in caplog.text


def test_it_is_read_without_litert(monkeypatch):
    path = two_convs().save()
    expected = in_litert(path, samples()[:1])[0]
    for module in [name for name in sys.modules if name.startswith(("ai_edge", "flatbuffers"))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(check, "SCRIPT", None)
    assert sqnr(expected, Session(import_tflite(path, {})).run({"x": samples()[0]})["y:0"]) > 90


def mixed_file():
    """It has most kinds of tables, and few bytes of weights."""
    file, encoded = File((1, 4, 4, 2)), {"dtype": "int8", "scale": 0.1, "zero": 3}
    x = file.op("PAD", file.conv(file.x, 2, 2, (1, 2)), [[0, 0], [1, 1], [0, 2], [0, 0]])
    x = file.op("RESIZE_BILINEAR", x, [3, 4], options="ResizeBilinear", alignCorners=True)
    window = {"strideH": 2, "strideW": 1, "filterHeight": 2, "filterWidth": 2}
    x = file.op("QUANTIZE", file.op("MAX_POOL_2D", x, options="Pool2D", **window), out=encoded)
    x = file.op(
        "RESHAPE", file.op("MEAN", x, [1], options="Reducer", out=encoded), [-1, 2], out=encoded
    )
    weight = file.constant(np.int8([[1, 2], [3, 4]]), scale=[0.1, 0.2])
    bias = file.constant([5, 6], scale=[0.01, 0.02])
    y = file.op("FULLY_CONNECTED", x, weight, bias, options="FullyConnected", out=encoded)
    return file.save(signature={file.x: "in", y: "out"})


def mutated(content, rng):
    """Change a few bytes, or an aligned number to a value at the edge of its range."""
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(len(content) - 4)
        if rng.random() < 0.5:
            changed[place] = rng.choice([0, 1, 255, rng.randrange(256)])
        else:
            number = rng.choice([0, 1, 2, 7, -1, -2, 2**16, 2**31 - 1, -(2**31)])
            changed[place & ~3 : (place & ~3) + 4] = number.to_bytes(4, "little", signed=True)
    return bytes(changed)


def test_any_change_of_the_bytes_gives_a_graph_or_an_error_that_names_the_file(monkeypatch):
    monkeypatch.setattr(check, "find_spec", lambda name: None)  # A process for each is too slow.
    path, rng, refused = mixed_file(), random.Random(0), []
    content = path.read_bytes()
    for _ in range(400):
        path.write_bytes(mutated(content, rng))
        try:
            assert import_tflite(path, {}).outputs
        except QuantkitError as error:
            refused.append(str(error))
    assert 100 < len(refused) < 380
    assert all(message.startswith("model.tflite: ") for message in refused)


def test_a_file_that_is_cut_short_is_refused():
    path = mixed_file()
    content = path.read_bytes()
    for length in range(0, len(content) - 16, 29):
        path.write_bytes(content[:length])
        with pytest.raises(QuantkitError, match=r"^model\.tflite: .*copy the file again"):
            import_tflite(path, {})


def test_a_file_past_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", replace(files.FILE_BYTES, maximum=1000))
    with pytest.raises(QuantkitError, match=r"model\.tflite: it has more than 1,000 bytes"):
        import_tflite(two_convs().save(), {})


def huge_sparse_weight(file):
    form = table("SparsityParameters", traversalOrder=[0, 1])
    file.op("ADD", file.x, file.constant([1.0], shape=(2**15, 2**15), sparsity=form))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (huge_sparse_weight, "bytes of constants"),
        (lambda file: file.op("ADD", file.x, file.constant([1.0], shape=(2**15, 2**15))), "size"),
        (lambda file: file.op("TILE", file.x, [2**10] * 4), "elements"),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(write, cause):
    write(file := File())
    path = file.save()
    tracemalloc.start()
    with pytest.raises(QuantkitError, match=cause):
        import_tflite(path, {})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24


def test_large_windows_are_not_run_for_the_check(caplog):
    file = File((1, 1024, 1024, 1))
    file.conv(file.x, 1, 1, kernel=(32, 32))
    assert import_tflite(file.save(), {}).nodes
    assert "its tensors are too large" in caplog.text


def test_large_tensors_are_not_run_for_the_check(caplog):
    path = two_convs((1, 2**14, 2**14, 3)).save()
    with pytest.raises(QuantkitError, match="past --max-memory"):
        quantkit.inspect(path, max_memory="1GiB")
    assert "its tensors are too large" in caplog.text


def test_a_tflite_file_is_the_default_model_if_there_is_no_onnx_file():
    Path("a.tflite").touch()
    assert resolve({}, None).model == Path("a.tflite")
    Path("b.onnx").touch()
    assert resolve({}, None).model == Path("b.onnx")


@pytest.mark.parametrize(
    ("file", "given", "advice"),
    [
        ("kws/saved_model.pb", "kws", r"from_saved_model\('kws'\)"),
        ("kws/saved_model.pb", "kws/saved_model.pb", r"from_saved_model\('kws'\)"),
        ("kws/it's.keras", "kws/it's.keras", r"load_model\(\"kws.*it's.keras\""),
        ("kws/net.H5", "kws/net.H5", "from_keras_model"),
        ("kws/net.pth", "kws/net.pth", r"(?s)calibrate\(module, loader\).*torch\.onnx\.export"),
        ("kws/notes.txt", "kws", "is a folder"),
    ],
)
def test_another_format_gets_the_lines_that_convert_it(file, given, advice):
    Path("kws").mkdir()
    Path(file).touch()
    with pytest.raises(QuantkitError, match=advice) as raised:
        quantkit.inspect(given)
    assert "pdmodel" not in str(raised.value)
    compile("\n".join(map(str.strip, str(raised.value).splitlines()[1:])), "advice", "exec")
