"""The settings of a run. Flags, recipe files and Python keywords all map to one type, `Recipe`."""

from quantkit.recipe.options import FEEDING_OPTIONS, Limits, Preprocessing, Recipe

__all__ = ["FEEDING_OPTIONS", "Limits", "Preprocessing", "Recipe"]
