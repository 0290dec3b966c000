import os

import cloudpickle
import pytest
from hypothesis import settings

from quantkit.engine.workers.threads import Threads

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A stored result would hide a fault. Tests of the cache turn it on, in a folder of their own.
os.environ["QUANTKIT_NO_CACHE"] = "1"


@pytest.fixture(autouse=True)
def only_work_that_can_be_sent(monkeypatch):
    """Small models run on threads. A large one would send the same work to other processes."""
    share = Threads.share
    monkeypatch.setattr(Threads, "share", lambda *both: cloudpickle.dumps(both[1]) and share(*both))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """No test sees the repository's own recipe, or leaves anything behind."""
    monkeypatch.chdir(tmp_path)
