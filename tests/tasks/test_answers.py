import numpy as np
import pytest
from nets import Net

from quantkit.data.sample import Sample
from quantkit.tasks.answers import CharacterErrors, WordErrors, is_same
from quantkit.tasks.scoring import Scoring


@pytest.mark.parametrize(
    ("task", "errors", "units"), [(WordErrors, 3, 6), (CharacterErrors, 8, 14)]
)
def test_errors_are_pooled_over_the_set(task, errors, units):
    truths, answers = {"0": "a b c d e", "1": "three", "2": ""}, ["a  c d e", "tree", "extra"]
    scoring = Scoring(task(), truths)
    for (name, truth), answer in zip(truths.items(), answers, strict=True):
        scoring.add(Sample(name, name, ()), truth, answer)
    result = scoring.result()
    assert result.units == units
    assert result.metrics[0].drop == pytest.approx(100 * errors / units)


def test_a_metric_of_all_answers_may_need_both_classes():
    def auc(answers, labels):
        scores, labels = np.array([each["y"].item() for each in answers]), np.array(labels)
        if len(set(labels)) < 2:
            raise ValueError("only one class")
        return (scores[labels == 1][:, None] > scores[labels == 0]).mean()

    net = Net((1, 4))
    net.op("Gemm", net.x, np.ones((4, 1)), out="y")
    feeds = net.feeds(30)
    labels = [int(feed["x"][0, :3].sum() > 0) for feed in feeds]
    run = net.calibrate(eval_dataset=feeds, labels=labels, metric=auc)
    metric = run.report.task.metrics[0]
    expected = auc([{"y": feed["x"].sum()} for feed in feeds], labels)
    assert (metric.name, metric.beats_chance) == ("auc", True)
    assert metric.float_value == pytest.approx(expected)
    assert f"{expected:.4g}" in repr(run)


class Result:
    def __init__(self, value):
        self.boxes = np.array([value, np.nan])


@pytest.mark.parametrize(
    "make", [str, Result, lambda x: {"a": [np.full(2, x), "b"]}, lambda x: (x, None), lambda x: {x}]
)
def test_answers_of_any_type_are_compared_by_value(make):
    assert is_same(make(1), make(1))
    assert not is_same(make(1), make(2))
