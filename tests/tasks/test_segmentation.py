import numpy as np
import pytest
from samples_on_disk import array_samples, image_samples, model_input, score, values

from quantkit import QuantkitError
from quantkit.tasks.choose import guessed_task
from quantkit.tasks.segmentation import Segmentation
from quantkit.tasks.task import Example

IDS = np.int64([[[0, 0], [1, 1]]])


def scores(ids):
    return np.stack([ids == 0, ids == 1], axis=1).astype("f")


@pytest.mark.parametrize(
    ("form", "counts"), [(scores, {}), (np.float32, {"y": 2}), (lambda x: x[:, None], {"y": 2})]
)
def test_every_item_of_a_batch_counts(form, counts):
    right, worse = (form(np.concatenate([IDS, second])) for second in (IDS, 1 - IDS))
    feed = {"x": np.arange(2.0)}
    task = Segmentation(Example({"y": right}, inputs=feed, class_counts=counts))
    samples = array_samples([feed])
    assert values(score(task, samples, [right], [worse])) == {"mIoU": pytest.approx(100 / 3)}
    with pytest.raises(QuantkitError, match="batch of 2 different items, but has one label"):
        score(task, samples, [right], [worse], labels=".")


@pytest.mark.parametrize(
    ("masks", "answers"),
    [
        ([[[0, 0], [255, 255]], [[0, 0], [1, 1]]], [0 * IDS, IDS]),  # 255 is ignored
        ([[[0, 0], [255, 255]], [[0, 0], [0, 0]]], [IDS, 0 * IDS]),  # 255 is class 1
    ],
)
def test_the_whole_dataset_decides_what_255_means(masks, answers):
    samples = image_samples(masks, model_input((1, 3, 2, 2)))
    task, outputs = Segmentation(Example({"y": scores(IDS)})), list(map(scores, answers))
    result = score(task, samples, outputs, outputs, labels="img")
    assert values(result) == {"mIoU": 100}
    assert {each.index: each.count for each in result.classes}[1] == 2


def test_a_mask_of_another_sample_shows_what_255_means():
    samples = image_samples([[[0, 0], [255, 255]], [[0, 0], [1, 1]]], model_input((1, 3, 2, 2)))
    task, outputs = Segmentation(Example({"y": scores(IDS)})), [scores(0 * IDS)]
    assert values(score(task, samples[:1], outputs, outputs, labels="img")) == {"mIoU": 100}


def test_ids_are_scored_as_the_classes_that_they_name():
    facts = {"layout": "nchw", "class_counts": {"y": 9}}
    assert guessed_task(Example({"y": IDS}, has_labels=True, **facts)).name == "segmentation"
    task = guessed_task(Example({"y": np.int64([3])}, **facts))
    samples = array_samples([{"x": np.ones(1)}] * 4)
    assert values(score(task, samples, [[3], [8], [0], [1]], [[3], [7], [0], [1]])) == {"top-1": 75}


def test_a_class_that_is_only_predicted_adds_no_zero_to_the_mean():
    task, samples = Segmentation(Example({"y": scores(IDS)})), array_samples([{"x": np.ones(1)}])
    stray = scores(np.int64([[[0, 0], [0, 1]]]))
    assert values(score(task, samples, [scores(0 * IDS)], [stray])) == {"mIoU": 75}
