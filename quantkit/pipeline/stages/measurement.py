"""Measure a quantized model's outputs and task metric on the report's samples."""

from quantkit.analysis.outputs import Measured, measure_outputs
from quantkit.errors import QuantkitError
from quantkit.graph.network import Network
from quantkit.pipeline.stages.job import CalibrationJob
from quantkit.quant.encoding import Encodings
from quantkit.simulate.lower import lower
from quantkit.simulate.runner import runner
from quantkit.tasks.choose import guessed_task, named_task
from quantkit.tasks.class_names import read_class_names
from quantkit.tasks.scoring import Scoring
from quantkit.tasks.task import Example


class Measurement:
    """The task and the labels of a job, with which quantized models are measured."""

    def __init__(self, job: CalibrationJob) -> None:
        samples, recipe = job.samples, job.recipe
        self._original, self._samples, self._feedback = job.original, samples, recipe.feedback
        example = _example(job)
        task = (
            named_task(recipe.task, example, recipe.lower_is_better)
            if recipe.task
            else guessed_task(example)
        )
        if task is None and (recipe.labels or recipe.max_drop is not None):
            option = "--labels" if recipe.labels else "--max-drop"
            raise QuantkitError(
                f"{option} needs a task, which the outputs do not identify. Give --task."
            )
        if recipe.names:
            if not (task and task.class_count):
                raise QuantkitError("--names needs a task that has classes. Give --task.")
            task.class_names = read_class_names(recipe.names, task.class_count)
        self._task = task
        self._labels = task.read_labels(recipe.labels, samples.listed) if task else None

    def calibration_scoring(self) -> Scoring:
        """Score calibration samples by their labels if any, or else against the float model."""
        assert self._task
        return Scoring(self._task, None if self._samples.source == "eval-dataset" else self._labels)

    def measure(self, network: Network, encodings: Encodings, with_task: bool = True) -> Measured:
        feedback, report = self._feedback, self._samples.report
        samples = report.in_sequence() if feedback else report
        producers = {name: network.before_cast(name) for name in network.outputs}
        output_encodings = {
            name: encodings.tensors[producer]
            for name, producer in producers.items()
            if producer in encodings.tensors
        }
        reference = runner(self._original, feedback, samples, is_float=True)
        quantized = runner(lower(network, encodings), feedback, samples)
        scoring = Scoring(self._task, self._labels) if self._task and with_task else None
        return measure_outputs(
            reference, quantized, output_encodings, samples, scoring, report.digests
        )


def _example(job: CalibrationJob) -> Example:
    feed, results = job.equivalence.feeds[0], job.equivalence.expected[0]
    image = next((model_input for model_input in job.inputs if model_input.layout), None)
    layout = (image.layout or "") if image else ""
    sizes = dict(zip(layout, feed[image.name].shape, strict=True)) if image else {}
    return Example(
        outputs={name: array for name, array in results.items() if name in job.original.outputs},
        layout=layout,
        image_size=(sizes["w"], sizes["h"]) if sizes else None,
        anchors=job.recipe.anchors,
        has_labels=bool(job.recipe.labels) or any(s.label is not None for s in job.samples.listed),
        ends_in_softmax=any(node.op == "Softmax" for node in job.original.nodes[-3:]),
    )
