import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from nets import Net

import quantkit
from quantkit import QuantkitError
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.loading import torch_models
from quantkit.recipe import Preprocessing

ROWS = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
CLASSES = np.arange(12) % 3


class Tensor:
    """Like torch's, it becomes an array only without its gradient, on the CPU, in float32."""

    def __init__(self, values, *obstacles):
        self.values, self.obstacles, self.ndim = values, {*obstacles}, np.ndim(values)
        self.dtype = "torch.bfloat16" if "float" in obstacles else "torch.float32"

    def without(self, obstacle):
        return Tensor(self.values, *self.obstacles - {obstacle})

    def detach(self):
        return self.without("detach")

    def cpu(self):
        return self.without("cpu")

    def float(self):
        return self.without("float")

    def __array__(self, *_, **__):
        if self.obstacles:
            raise RuntimeError(f"call {min(self.obstacles)}() first")
        return np.asarray(self.values)


def index(dataset, *shapes, limit=None, folder=None):
    inputs = [
        Input(name, np.dtype(np.float32), shape, Preprocessing())
        for name, shape in zip("xz", shapes or [(None, 5)], strict=False)
    ]
    return Indexer(inputs, folder).index(dataset, limit)


@pytest.mark.parametrize("batch", [1, None, 4])
@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: [x, y],
        lambda x, y: (Tensor(x, "detach", "cpu", "float"), Tensor(y, "cpu")),
        lambda x, y: ({"x": x}, y.tolist()),
        lambda x, y: [[x], y],
        lambda x, y: {"image": x, "Label": y, "path": ["a"] * len(y), "index": y},
    ],
)
def test_each_row_is_a_sample_with_its_label(form, batch, tmp_path):
    batches = [form(ROWS[i : i + 5], CLASSES[i : i + 5]) for i in (0, 5, 10)]
    samples = index(batches, (batch, 5), folder=tmp_path)
    assert [sample.label for sample in samples] == list(map(str, CLASSES))
    for sample, row in zip(samples, ROWS, strict=True):
        assert np.array_equal(sample.load()["x"], np.tile(row, (batch or 1, 1)))


@pytest.mark.parametrize(
    ("item", "count"),
    [
        (ROWS, 1),
        ((ROWS,), 1),
        ({"x": ROWS}, 1),
        (ROWS.tolist(), 1),
        (ROWS.astype(ml_dtypes.bfloat16), 1),
        (Tensor(ROWS), 12),
        ([Tensor(ROWS)], 12),
        ({"x": Tensor(ROWS)}, 12),
        ((Tensor(ROWS[0]), 2), 1),
    ],
)
def test_only_a_bare_array_keeps_its_batch(item, count, tmp_path):
    assert len(index([item], folder=tmp_path)) == count


@pytest.mark.parametrize(
    ("item", "label"),
    [((ROWS, -ROWS), None), (((ROWS, -ROWS), CLASSES), "1"), ([ROWS, -ROWS, CLASSES], "1")],
)
def test_a_pair_is_two_inputs_if_the_model_has_two(item, label, tmp_path):
    second = index([item], (1, 5), (1, 5), folder=tmp_path)[1]
    assert second.label == label
    assert np.array_equal(second.load()["z"], -ROWS[1:2])


def failing():
    yield ROWS
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(ROWS, CLASSES[:7])], "item 0: it has 12 samples and 7 labels"),
        ([(ROWS, CLASSES, CLASSES)], "item 0: it has 3 parts"),
        ([[[ROWS, ROWS], CLASSES]], "item 0: it has 2 parts"),
        ([Tensor(ROWS, "to_dense")], r"item 0: its Tensor cannot become an array: call to_dense"),
        (failing(), "item 1: the dataset raised OSError: the disk is gone"),
        (5, "item 0: the dataset raised TypeError"),
    ],
)
def test_a_bad_item_is_refused_by_its_place(dataset, message, tmp_path):
    with pytest.raises(QuantkitError, match=message):
        index(dataset, folder=tmp_path)


class Dataset:
    def __init__(self, size):
        self.size, self.reads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, key):
        self.reads += 1
        return np.full(5, key, np.float32), key % 3


class BatchSampler(SimpleNamespace):
    def __len__(self):
        return len(self.sampler)


class Shuffled(list):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self[:]).tolist())


class SubsetSampler(Shuffled):
    @property
    def indices(self):
        return self[:]


class DataLoader:
    def __init__(self, dataset, sampler):
        self.dataset, self.batch_sampler = dataset, BatchSampler(sampler=sampler)

    def collate_fn(self, rows):
        return [Tensor(np.stack(column)) for column in zip(*rows, strict=True)]

    def __iter__(self):
        return (self.collate_fn([self.dataset[key]]) for key in self.batch_sampler.sampler)


class Doubling(DataLoader):
    def __iter__(self):
        return ([Tensor(2 * x.values), y] for x, y in super().__iter__())


@pytest.fixture
def torch_classes(monkeypatch):
    classes = {each.__name__: each for each in (Dataset, DataLoader, BatchSampler)}
    module = SimpleNamespace(IterableDataset=(), SubsetRandomSampler=SubsetSampler, **classes)
    monkeypatch.setitem(sys.modules, "torch.utils.data", module)


@pytest.mark.usefixtures("torch_classes")
def test_a_loader_gives_the_same_few_rows_of_its_sampler_each_time(tmp_path):
    def taken(kind):
        dataset = Dataset(10_000)
        loader = kind(dataset, Shuffled(range(0, 10_000, 2)))
        keys = [int(each.load()["x"][0, 0]) for each in index(loader, limit=20, folder=tmp_path)]
        assert dataset.reads <= 21
        return keys

    keys = taken(DataLoader)
    assert keys == taken(DataLoader)
    assert len(set(keys)) == 20
    assert max(keys) > 5000
    assert all(key % 2 == 0 for key in keys)
    assert all(key % 4 == 0 for key in taken(Doubling))


@pytest.mark.usefixtures("torch_classes")
def test_a_random_subset_is_in_the_order_of_its_indices(tmp_path):
    samples = index(DataLoader(Dataset(9), SubsetSampler([7, 2, 8, 0])), limit=9, folder=tmp_path)
    assert [each.load()["x"][0, 0] for each in samples] == [7, 2, 8, 0]


@pytest.mark.parametrize("label", [2, [2]])
def test_with_one_label_the_first_axis_is_not_the_batch(label, tmp_path):
    [sample] = index([(Tensor(ROWS), label)], (None, 5), folder=tmp_path)
    assert (sample.label, sample.shapes()) == ("2", {"x": (12, 5)})


class Unlabelled(Dataset):
    def __getitem__(self, key):
        if not key:
            raise OSError("the first file is damaged")
        return (ROWS,)


@pytest.mark.usefixtures("torch_classes")
@pytest.mark.parametrize(
    ("dataset", "shapes"),
    [
        (Unlabelled(3), [(1, 12, 5), (12, 5)]),
        (DataLoader(Unlabelled(3), range(3)), [(1, 12, 5), (1, 1, 12, 5)]),
        (Tensor(ROWS), [(1, 5), (1, 12, 5)]),
        ([(ROWS, 2)], [(1, 12, 5), (1, 5)]),
    ],
)
def test_a_module_is_tried_on_the_first_good_item_as_a_row_and_as_a_batch(dataset, shapes):
    module, (first, _) = SimpleNamespace(forward=lambda x: x), torch_models._first_item(dataset)
    assert [x["x"].shape for x in torch_models._examples(module, first, dataset, {})] == shapes


def classifier():
    net = Net((1, 5))
    weight = net.weights(5, 3)
    net.op("Gemm", net.x, weight)
    return net.save(), (ROWS @ weight).argmax(1)


def measured(model, **options):
    run = quantkit.calibrate(model, ROWS, effort="fast", **options)
    return run.report.task.against, run.report.task.metrics[0].float_value


@pytest.mark.parametrize("form", [list, Tensor, np.float32, lambda y: np.eye(3)[y]])
def test_labels_may_be_a_sequence(form):
    model, truth = classifier()
    truth[:3] = (truth[:3] + 1) % 3
    labels = list(map(Tensor, truth)) if form is Tensor else form(truth)
    assert measured(model, eval_dataset=ROWS, labels=labels) == ("labels", 75)


def test_too_few_labels_are_refused():
    with pytest.raises(QuantkitError, match="labels= has 2 labels for 12 samples"):
        measured(classifier()[0], labels=[0, 1])


def test_the_users_metric_gets_the_labels_as_they_were_given():
    def hits(outputs, truth):
        return 100.0 * (next(iter(outputs.values())).argmax() == truth)

    model, truth = classifier()
    assert measured(model, eval_dataset=[(ROWS, truth)], task=hits) == ("labels", 100)


@pytest.mark.parametrize("task", ["segmentation", "restoration"])
def test_masks_and_clean_images_are_labels(task):
    net = Net()
    net.op("Conv", net.x, np.eye(3)[..., None, None])
    images = np.random.default_rng(0).random((4, 3, 12, 12), np.float32)
    masks = np.where(images[:, 0] > 0.9, 255, images.argmax(1))
    truth = masks if task == "segmentation" else images + 0.01
    options = {"task": task} | ({"output_range": (0, 1)} if task == "restoration" else {})
    report = net.calibrate(feeds=[(images, truth)], **options).report
    assert report.task.against == "labels"
    expected = 100 if task == "segmentation" else 40
    assert report.task.metrics[0].float_value == pytest.approx(expected, abs=0.1)


def test_an_object_that_is_no_model_gets_a_short_refusal():
    with pytest.raises(QuantkitError, match=r"^a list is not a model\. .{0,99}$"):
        quantkit.calibrate([ROWS] * 99, ROWS)
