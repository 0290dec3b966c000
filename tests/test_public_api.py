"""Programs rely on these names. Add to them; never rename or remove one."""

import inspect

import quantkit


def test_names():
    assert quantkit.__all__ == ["QuantkitError", "Recipe", "Run", "calibrate", "inspect", "load"]
    assert all(callable(getattr(quantkit, name)) for name in quantkit.__all__)


def test_arguments():
    def arguments(function):
        return " ".join(inspect.signature(function).parameters)

    assert arguments(quantkit.calibrate) == "model dataset eval_dataset recipe options"
    assert arguments(quantkit.inspect) == "model input_shape outputs target max_memory"
    assert arguments(quantkit.load) == "folder"


def test_options():
    assert " ".join(sorted(quantkit.Recipe.model_fields)) == (
        "color dataset effort eval_dataset holdout input_shape inputs interpolation keep_float "
        "layout max_memory mean model no_report observer opset out outputs pad_value preprocess "
        "resize resize_short skip_steps static_shapes std target tensors threads"
    )


def test_a_run():
    public = {
        name for name in (*dir(quantkit.Run), *quantkit.Run.__annotations__) if name[0] != "_"
    }
    assert public == {"encodings", "folder", "model_path", "recipe", "report"}
