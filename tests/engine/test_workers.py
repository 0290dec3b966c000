"""Every kind of worker gives the same run, and none outlives its command."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from nets import Net, plain_net

import quantkit
from quantkit import QuantkitError
from quantkit.data.sample import Sample
from quantkit.engine.streams import Streams
from quantkit.engine.workers.cluster import _Shared
from quantkit.engine.workers.processes import Processes
from quantkit.engine.workers.threads import Threads, Workers
from quantkit.graph import products, session

posix = pytest.mark.skipif(os.name != "posix", reason="it sends signals")


@pytest.fixture
def started(monkeypatch):
    """Makes every job long enough for processes, and lists how many each command starts."""
    counts, start = [], Processes.__init__
    monkeypatch.setattr("quantkit.methods.memory.LONG_JOB_NODES", 0)
    monkeypatch.setattr(Processes, "__init__", lambda *a: counts.append(a[1]) or start(*a))
    return counts


def varied_net():
    """It has branches, a depthwise layer, a wide one, and one with a single row in each sample."""
    net = Net((1, 3, 20, 20))
    stem = net.op("Relu", net.conv(net.x, 3, 32))
    depthwise = net.op("Conv", stem, net.weights(32, 1, 3, 3), group=32, pads=[1] * 4)
    branches = net.swish(depthwise), net.conv(stem, 32, 40), net.conv(stem, 32, 8, 1)
    pooled = net.op("GlobalAveragePool", net.op("Concat", *branches, axis=1))
    net.op("Gemm", net.op("Flatten", pooled), net.weights(80, 10), net.weights(10))
    return net


def run_files(net, **options):
    run = net.calibrate(feeds=net.feeds(44), effort="balanced", **options)
    assert [trial.kept for trial in run.report.steps if trial.step == "refit"] == [True]
    return run.model_path.read_bytes(), run.report.layers, run.report.outputs


def workers_of(process):
    return [each for each in process.children() if "serve()" in " ".join(each.cmdline())]


@pytest.mark.parametrize("kind", [Workers, partial(Threads, 2), partial(Processes, 2, Path())])
def test_work_reads_what_was_shared_and_what_was_kept_at_its_place(kind):
    workers = kind()
    try:
        ten = workers.share(10)
        kept = [workers.keep(place, partial(int.__mul__, place), ten) for place in range(3)]
        sums = [workers.submit(place, int.__add__, ten, each) for place, each in enumerate(kept)]
        assert [each.result() for each in sums] == [10, 20, 30]
        with pytest.raises(ZeroDivisionError):
            workers.submit(1, abs, workers.keep(1, lambda: 1 / 0)).result()
        assert workers.submit(1, lambda: print("not a reply") or 5).result() == 5
    finally:
        workers.close()


def test_a_process_frees_a_value_that_its_caller_no_longer_holds():
    class Marked:
        def __del__(self):
            Path("freed").touch()

    workers = Processes(1, Path())
    kept = workers.keep(0, Marked)
    is_freed = partial(workers.submit, 0, partial(os.path.exists, "freed"))
    assert not is_freed().result()
    del kept
    assert is_freed().result()
    workers.close()


def test_the_run_does_not_depend_on_the_kind_or_the_number_of_workers(started, monkeypatch):
    net = varied_net()
    alone = run_files(net, threads=1)
    assert run_files(net, threads=2) == run_files(net, threads=3) == alone
    assert (started, workers_of(psutil.Process())) == ([2, 3], [])
    monkeypatch.setattr("quantkit.methods.memory.LONG_JOB_NODES", 10**9)
    assert run_files(net, threads=5) == alone
    assert started == [2, 3]


def test_a_small_model_starts_no_process(monkeypatch):
    monkeypatch.setattr(Processes, "__init__", None)
    assert plain_net().calibrate(feeds=plain_net().feeds(128), effort="balanced", threads=4).report


def test_the_search_decodes_a_sample_once(monkeypatch):
    loads, load = [], Sample.load
    monkeypatch.setattr(Sample, "load", lambda self: loads.append(self.name) or load(self))
    net = varied_net()
    net.calibrate(feeds=net.feeds(44), effort="balanced", no_report=True, holdout=0)
    assert np.median([loads.count(name) for name in set(loads)]) == 1


def test_the_users_functions_stay_in_the_users_process(started):
    net, lock, callers = plain_net(), threading.Lock(), set()  # A lock cannot be pickled.
    for index, feed in enumerate(net.feeds(24)):
        np.save(f"{index}.npy", feed["x"])

    def noted(value):
        with lock:
            callers.add(os.getpid())
        return value

    run = quantkit.calibrate(
        net.save(),
        [Path(f"{index}.npy") for index in range(24)],
        preprocess=lambda path: noted(np.load(path)),
        task=lambda outputs, truth: noted(-float(np.abs(outputs["y"] - truth["y"]).mean())),
        threads=2,
    )
    assert (started, callers) == ([2], {os.getpid()})
    assert run.report.task.metrics[0].quantized_value < 0


def test_a_worker_names_the_sample_that_it_cannot_read(started):
    feeds = plain_net().feeds(24)
    for index, feed in enumerate(feeds):
        np.save(f"{index}.npy", feed["x"] * (np.nan if index == 13 else 1))
    with pytest.raises(QuantkitError, match=r"13\.npy"):
        quantkit.calibrate(plain_net().save(), sorted(Path().glob("*.npy")), threads=2)
    assert workers_of(psutil.Process()) == []


def test_a_dead_worker_ends_the_command_and_leaves_nothing(started, monkeypatch):
    advance = Streams.advance_quantized

    def kill_one(*arguments):
        workers_of(psutil.Process())[-1].kill()
        monkeypatch.setattr(Streams, "advance_quantized", advance)
        advance(*arguments)

    monkeypatch.setattr(Streams, "advance_quantized", kill_one)
    with pytest.raises(QuantkitError, match=r"a worker process ended with status .*--max-memory"):
        run_files(varied_net(), threads=2, out="run")
    assert workers_of(psutil.Process()) == []
    assert not list(Path().glob("*run*"))


SCRIPT = """
import pathlib, sys, time
import quantkit, quantkit.methods.memory, quantkit.engine.streams

print("the script runs")
quantkit.methods.memory.LONG_JOB_NODES = 0
if "wait" in sys.argv:
    mark = pathlib.Path("waits")
    quantkit.engine.streams.Streams.read = lambda *_: [mark.touch(), time.sleep(60)]
quantkit.calibrate("model.onnx", "samples.npy", threads=2, out="run", no_report=True)
"""


def script(*arguments):
    """It has no main guard. A worker must not import the module beside it either."""
    net = plain_net()
    net.save()
    np.save("samples.npy", np.concatenate([feed["x"] for feed in net.feeds(24)]))
    Path("own").mkdir()
    Path("own/script.py").write_text(SCRIPT)
    Path("numpy.py").write_text("raise SystemExit(1)")
    words = [sys.executable, "own/script.py", *arguments]
    return psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_script_needs_no_main_guard():
    assert script().communicate() == ("the script runs\n", "")
    assert Path("run/model.quant.onnx").exists()


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_worker_outlives_its_caller(name):
    caller = script("wait")
    while not Path("waits").exists():
        assert caller.poll() is None
        time.sleep(0.05)
    workers = workers_of(caller)
    caller.send_signal(getattr(signal, name))
    _, errors = caller.communicate(timeout=30)  # The workers hold its pipe open until they end.
    assert (len(workers), errors.count("Traceback")) == (2, name == "SIGINT")
    assert not Path("run").exists()


def test_a_cluster_does_all_steps_and_builds_a_lost_shard_again(monkeypatch):
    distributed = pytest.importorskip("distributed")
    net = varied_net()
    alone, advance, steps = run_files(net, threads=1), Streams.advance_quantized, []
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        victim = psutil.Process(min(client.run(os.getpid).values()))

        def kill_in_the_middle(*arguments):
            steps.append(None)
            if len(steps) == 3:
                victim.kill()
            advance(*arguments)

        monkeypatch.setattr(Streams, "advance_quantized", kill_in_the_middle)
        monkeypatch.setattr("quantkit.methods.reconstruction.layer_fit.regress", None)
        assert run_files(net, scheduler=client) == alone
    assert len(steps) > 3


@pytest.mark.parametrize(("provider", "fits"), [(session.CUDA, True), ("AnotherProvider", False)])
def test_cuda_gets_the_streams_the_gradients_and_the_hessians(monkeypatch, provider, fits):
    """The CPU stands in for the GPU."""
    users, build, run = set(), session.Session.__init__, session.Session.run

    def on_the_cpu(self, network, optimize=True, provider="cpu", arena=True):
        build(self, network, optimize, "cpu", arena)
        self.is_on_gpu = provider == "gpu"

    def noted(self, feed):
        if getattr(self, "is_on_gpu", False):  # Cached sessions may be older than this test.
            frame = sys._getframe()
            while frame := frame.f_back:
                users.add(frame.f_code.co_name)
        return run(self, feed)

    monkeypatch.setattr(session.Session, "run", noted)
    monkeypatch.setattr(session.Session, "__init__", on_the_cpu)
    providers = {"cpu": session.CPU, "gpu": provider}
    for module in ("graph.session", "loading.model", "methods.memory"):
        monkeypatch.setattr(f"quantkit.{module}.find_provider", providers.get)
    run_files(varied_net(), threads=1, provider="gpu")
    products._session.cache_clear()
    steps = {"advance_floats", "advance_quantized", "input_gradient", "lower_product"}
    assert "_statistics_of" in users
    assert steps & users == (steps if fits else set())


def test_a_cluster_sends_a_shared_value_on_as_it_was_given():
    shared = _Shared(pickle.dumps({"weights": 1}))
    shared.value["cache"] = threading.Lock()
    assert pickle.loads(pickle.dumps(shared)).value == {"weights": 1}
