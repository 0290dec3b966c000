"""The Paddle backend: it imports Paddle inference models, and exports Paddle-Lite models."""

from quantkit.backends.backend import Backend, Importer
from quantkit.backends.paddle.export import export_paddle_lite
from quantkit.backends.paddle.importer import import_paddle, is_paddle, paddle_files

BACKEND = Backend(export_paddle_lite, Importer(is_paddle, import_paddle, paddle_files))
