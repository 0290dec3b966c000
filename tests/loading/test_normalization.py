"""A mean and std that the user left out are taken from the model, but only on clear evidence."""

import numpy as np
import onnx
import pytest
from nets import Net, plain_net, write_images
from PIL import Image

import quantkit

IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def found(model, **options):
    """Return the mean and std of the run, or None if they were assumed."""
    write_images(count=8)
    run = quantkit.calibrate(model, "img", effort="fast", **options)
    if run.report.assumed_inputs:
        return None
    assert "taken from" in repr(run)
    return run.recipe.mean, run.recipe.std


def trained_with(mean, std, color="rgb"):
    pixels = np.float32([Image.open(name) for name in write_images("train", count=32)])
    pixels = pixels[..., ::-1] if color == "bgr" else pixels
    net = Net()
    weight = net.weights(16, 3, 1, 1)
    features = ((pixels - mean) / std).reshape(-1, 3) @ weight[..., 0, 0].T
    statistics = np.ones(16), np.zeros(16), features.mean(0), features.var(0)
    net.conv(net.op("BatchNormalization", net.op("Conv", net.x, weight), *statistics), 16, 4)
    return net.model()


@pytest.mark.parametrize(
    "normalization", [((0,), (1,)), ((0,), (255,)), ((127.5,), (127.5,)), IMAGENET]
)
def test_a_batch_norm_shows_the_normalization_of_training(normalization):
    assert found(trained_with(*normalization)) == normalization


def test_what_was_found_is_fed_in_the_order_of_the_colours():
    mean, std = (each[::-1] for each in IMAGENET)
    assert found(trained_with(mean, std, "bgr"), color="bgr") == (mean, std)
    encoding = quantkit.load("quantkit-out").encodings.tensors["x"]
    assert encoding.scale * encoding.zero_point == pytest.approx(123.675 / 58.395, abs=0.02)


@pytest.mark.parametrize(("mean", "std"), [(120, 85), (0, 30), (255, 127.5)])
def test_an_unusual_normalization_is_not_taken_for_a_usual_one(mean, std):
    assert found(trained_with(mean, std)) is None


@pytest.mark.parametrize(
    ("steps", "std"),
    [
        ([("Mul", 1 / 255)], 1),
        ([("Div", 127.5), ("Sub", 1.0)], 1),
        ([("Sub", np.reshape(IMAGENET[0], (3, 1, 1)))], 1),
        ([("Sub", 0.45), ("Div", 0.225)], 255),
        ([("Mul", 0.46), ("Add", -0.03)], None),
        ([("Mul", 1.0)], None),
    ],
)
def test_a_model_that_normalizes_its_input_shows_what_it_takes(steps, std):
    net = Net()
    x = net.x
    for op, constant in steps:
        x = net.op(op, x, constant)
    net.conv(x, 3, 4)
    assert found(net.model()) == (std and ((0,), (std,)))


@pytest.mark.parametrize(
    ("properties", "normalization"),
    [
        ({"Image.NominalPixelRange": "Normalized_1_1"}, ((127.5,), (127.5,))),
        ({"stride": "32", "names": "{0: 'cat'}"}, ((0,), (255,))),
        ({}, None),
    ],
)
def test_metadata_shows_the_normalization(properties, normalization):
    onnx.helper.set_model_props(model := plain_net().model(), properties)
    assert found(model) == normalization


def test_the_reports_samples_do_not_change_what_is_found():
    arrays = [feed["x"] for feed in Net().feeds()]
    assert found(trained_with(127.5, 127.5), eval_dataset=arrays) == ((127.5,), (127.5,))
    assert quantkit.load("quantkit-out").report.outputs[0].sqnr_db > 25


def test_dull_images_are_no_evidence():
    model = trained_with(127.5, 127.5)
    for name in write_images("dull", count=8):
        Image.open(name).point(lambda value: 120 + (value - 127.5) / 2.2).save(name)
    assert quantkit.calibrate(model, "dull", effort="fast").report.assumed_inputs == ["x"]


@pytest.mark.parametrize("normalizes", [True, False])
def test_no_mean_is_blamed_if_the_model_normalizes_each_image(normalizes):
    net = Net()
    x = net.op("InstanceNormalization", net.x, np.ones(3), np.zeros(3)) if normalizes else net.x
    first = net.op("Conv", x, net.weights(8, 3, 1, 1), np.full(8, 1e-3))
    net.op("Conv", net.op("Relu", first), net.weights(4, 8, 1, 1), np.ones(4))
    kinds = [finding.kind for finding in net.calibrate().report.findings]
    assert ("normalization" in kinds) != normalizes
