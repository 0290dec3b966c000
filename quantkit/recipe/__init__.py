"""The settings of a run: one type behind the flags, the recipe files and the Python keywords."""

from quantkit.recipe.options import FEEDING_OPTIONS, Limits, Preprocessing, Recipe

__all__ = ["FEEDING_OPTIONS", "Limits", "Preprocessing", "Recipe"]
