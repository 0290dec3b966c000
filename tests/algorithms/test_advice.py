"""A fix is measured before it is printed, and gains what it promises."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nets import Net, plain_net

import quantkit

NAME = "a b'$(x)*"


def net_with_a_weak_spot():
    """One channel of a Swish is 300 times as wide as the others, and hardly matters."""
    net, gains = Net(), np.array([300.0] + [1] * 7)
    hidden = net.swish(net.conv(net.x, 3, 8, 1, gains=gains), out=NAME)
    x = net.op("Conv", hidden, net.weights(16, 8, 1, 1) / gains[:, None, None])
    net.conv(net.op("Relu", net.conv(x, 16, 16)), 16, 8, out="y")
    return net


def saved(net, count=48):
    np.save("samples.npy", np.concatenate([feed["x"] for feed in net.feeds(count)]))
    return {"model": net.save(), "dataset": "samples.npy", "max_overhead": 0}


def test_the_printed_command_gains_what_it_promises():
    options = saved(net_with_a_weak_spot())
    first = quantkit.calibrate(**options, out="my run")
    [fix], before = first.report.fixes, first.report.outputs[0].sqnr_db
    assert first.report.findings[0].mend.endswith(fix.command)
    lines = repr(first).splitlines()
    start = next(i for i, line in enumerate(lines) if "quantkit calibrate" in line)
    end = next(i for i in range(start, len(lines)) if not lines[i].endswith("\\"))
    pasted = "\n".join(lines[start : end + 1])
    pasted = pasted.replace("quantkit", f"{shlex.quote(sys.executable)} -m quantkit", 1)
    subprocess.run(pasted, shell=True, check=True, capture_output=True)
    second = quantkit.load("my run").report
    assert fix.gain_db > 10
    assert second.outputs[0].sqnr_db - before == pytest.approx(fix.gain_db, abs=3)
    assert second.share_in_8_bits == pytest.approx(fix.share_in_8_bits)
    assert not second.fixes


def test_a_new_fix_keeps_the_earlier_patterns():
    run = quantkit.calibrate(**saved(net_with_a_weak_spot()), keep_float="y_node")
    assert run.report.fixes[0].options[0] == "--keep-float=y_node"


def test_a_target_without_float_gets_the_limit_and_no_command():
    Path("chip.toml").write_text("promotions = []")
    report = quantkit.calibrate(**saved(net_with_a_weak_spot()), target="chip.toml").report
    assert not report.fixes
    assert "runs nothing in float" in report.findings[0].mend


def test_a_fix_that_does_not_help_is_not_offered():
    """Each of 40 layers adds a little noise, so no few of them matter."""
    net = Net((1, 8, 4, 4))
    x = net.x
    for _ in range(40):
        x = net.op("Conv", x, np.linalg.qr(net.weights(8, 8))[0][..., None, None])
    wide = {node.output[0]: {"range": (-12, 12)} for node in net.nodes}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantkit.algorithms.advice.advisor.MOST_NAMES", 1)
        report = net.calibrate(feeds=net.feeds(32), tensors=wide).report
    assert not report.fixes
    assert "was tried, and gained under 1 dB" in report.findings[0].mend


def test_the_whole_chain_before_a_log_is_freed():
    net = Net()
    parts = [net.conv(net.x, 3, 4, gains=np.geomspace(0.01, 1, 4), out=name) for name in "ab"]
    power = net.op("Add", *(net.op("Mul", part, part) for part in parts), out="power")
    net.conv(net.conv(net.op("Log", net.op("Add", power, 1e-9)), 4, 8), 8, 8)
    [fix] = net.calibrate(feeds=net.feeds(32)).report.fixes
    names = [option.partition("=")[2] for option in fix.options]
    assert {"a", "b", "power"} <= set(names)
    assert net.calibrate(feeds=net.feeds(32), keep_float=names).report.outputs[0].sqnr_db > 25


def test_a_healthy_model_tries_nothing(monkeypatch):
    monkeypatch.setattr("quantkit.pipeline.stages.advice.Advisor", None)
    assert plain_net().calibrate().report.fixes == []
