import weakref

import numpy as np
import pytest
from nets import Net, plain_net
from samples_on_disk import array_samples

from quantkit.engine import attribution
from quantkit.engine.runner import Recording
from quantkit.engine.samples import Samples
from quantkit.files.low_memory import is_on_disk
from quantkit.graph.session import Session


@pytest.mark.parametrize("fits", [True, False])
def test_a_recording_replaces_its_session(monkeypatch, fits):
    if not fits:
        monkeypatch.setattr("quantkit.engine.runner.MOST_BYTES_IN_MEMORY", 100)
    net = plain_net()
    feeds, session = net.feeds(3), Session(net.network())
    expected = [session.run(feed)["y"].copy() for feed in feeds]
    recording = Recording(session.run, Samples(array_samples(feeds)))
    session = weakref.ref(session)
    assert session() is None
    inputs, outputs = zip(*recording.map(lambda f, r: (f["x"], r["y"]), ""), strict=True)
    np.testing.assert_array_equal(inputs, [feed["x"] for feed in feeds])
    np.testing.assert_array_equal(outputs, expected)
    assert {is_on_disk(array) for array in outputs} == {not fits}


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_a_large_model_has_one_session_at_a_time_while_its_errors_are_traced(
    monkeypatch, is_on_disk
):
    if is_on_disk:
        monkeypatch.setattr("quantkit.graph.storage.MOST_WEIGHT_BYTES_IN_MEMORY", 0)
    followers, open_then = weakref.WeakSet(), []
    make_follower, errors = attribution.Follower, attribution.ErrorAttribution._errors

    def watched_follower(*arguments):
        follower = make_follower(*arguments)
        followers.add(follower)
        return follower

    def watched_errors(*arguments):
        open_then.append(len(followers))
        return errors(*arguments)

    monkeypatch.setattr(attribution, "Follower", watched_follower)
    monkeypatch.setattr(attribution.ErrorAttribution, "_errors", watched_errors)
    net = Net((1, 64))
    net.op("Gemm", net.x, net.weights(64, 64))
    net.calibrate(threads=1)
    assert set(open_then) == {0 if is_on_disk else 1}
