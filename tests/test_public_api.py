"""Programs rely on these names. Add to them; never rename or remove one."""

import inspect

import quantkit


def test_names():
    assert quantkit.__all__ == [
        "QuantkitError",
        "Recipe",
        "Run",
        "calibrate",
        "compare",
        "diff",
        "export",
        "gate",
        "inspect",
        "load",
        "observe_shard",
    ]
    assert all(callable(getattr(quantkit, name)) for name in quantkit.__all__)


def test_arguments():
    def arguments(function):
        return " ".join(inspect.signature(function).parameters)

    assert arguments(quantkit.calibrate) == "model dataset eval_dataset recipe options"
    assert arguments(quantkit.inspect) == "model input_shape outputs target max_memory"
    assert arguments(quantkit.export) == "run format out python allow_unfit"
    assert arguments(quantkit.observe_shard) == "model dataset shard out recipe options"
    assert arguments(quantkit.load) == "folder"
    assert arguments(quantkit.compare) == "first second dataset min_sqnr export recipe options"
    assert arguments(quantkit.diff) == "a b more"
    assert arguments(quantkit.gate) == "run baseline recipe export limits"


def test_options():
    assert " ".join(sorted(quantkit.Recipe.model_fields)) == (
        "allow_assumed_preprocessing allow_calibration_samples allow_silent_outputs anchors "
        "audio cache_size color dataset effort eval_dataset feedback holdout input_shape inputs "
        "interpolation keep_float labels layout lower_is_better max_cpu_operators max_drop "
        "max_eval_samples max_float_layers max_memory max_overhead max_samples max_size max_sram "
        "mean metric min_cosine min_samples min_sqnr mixed_precision model models names no_cache "
        "no_labels no_report observer opset out output_range outputs pad_value pipeline preprocess "
        "preset promoted provider resize resize_short scheduler skip_bad_samples skip_steps "
        "static_shapes statistics std target task tensors threads white_level"
    )


def test_a_run():
    public = {
        name for name in (*dir(quantkit.Run), *quantkit.Run.__annotations__) if name[0] != "_"
    }
    assert public == {
        "decode_path",
        "encodings",
        "folder",
        "model_path",
        "models",
        "recipe",
        "report",
        "what_if",
    }
