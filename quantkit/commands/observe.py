"""`quantkit observe`: write the statistics of one shard of the samples."""

import re
from dataclasses import replace
from pathlib import Path

from quantkit.commands.calibrate import prepare_for_target
from quantkit.data.datasets import Datasets
from quantkit.engine.collect import DerivedStatistics, observe_rest
from quantkit.engine.statistics import read_statistics, write_statistics
from quantkit.engine.workers.launcher import Launcher
from quantkit.errors import QuantkitError
from quantkit.files.paths import check_path
from quantkit.loading.model import load_with_samples
from quantkit.loading.statistics import origin_of, resume_or_start
from quantkit.methods.preparation import plan_options_for
from quantkit.recipe import Recipe
from quantkit.targets.planner import make_plan
from quantkit.targets.target import load_target


def observe_shard(
    recipe: Recipe,
    datasets: Datasets,
    launcher: Launcher,
    shard: str,
    out: Path,
) -> None:
    """Observe one shard. If `out` holds part of the same job, continue from there."""
    check_path(out)
    index, count = _parse_shard(shard)
    target = load_target(recipe.target)
    recipe, model, split = load_with_samples(recipe, target, datasets, launcher, only_observes=True)
    network = prepare_for_target(model, recipe, target).network
    samples = replace(split.calibration, items=split.calibration.items[index - 1 :: count])
    plan = make_plan(network, target, plan_options_for(network, recipe))
    names = DerivedStatistics(network, plan).measured
    origin = origin_of(model, recipe.feedback, split.dataset, samples)
    if out.exists():
        read_statistics(out)  # Any other file is the user's, and must not be replaced.
    known = resume_or_start(out, origin, names, samples)
    observed = observe_rest(network, names, samples, known, out)
    finished = replace(
        observed,
        digests=frozenset(samples.digests),
        function_digests=frozenset(filter(None, samples.function_digests)),
    )
    write_statistics(out, finished)


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise QuantkitError(f"--shard {shard}: give one of 1/N to N/N, such as 3/8.")
    return int(match[1]), int(match[2])
