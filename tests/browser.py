"""Headless Chromium, driven through the DevTools protocol over a pipe."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --remote-debugging-pipe
--disable-features=IsolateSandboxedIframes""".split()  # noqa: SIM905
DRAWN = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


@contextmanager
def chromium(profile):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    # Chromium reads the protocol from file descriptor 3, and writes it to 4.
    redirect = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*redirect, program, *FLAGS, *as_root, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    """One tab. It shows pages unchanged, so their Content-Security-Policy applies."""

    def __init__(self, process):
        self._process, self._unread, self._events, self._session = process, b"", [], {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def send(self, method, **parameters):
        message = {"id": 1, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (reply := self._receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            received = self._process.stdout.read1()
            assert received, "Chromium has ended"
            self._unread += received
        message, self._unread = self._unread.split(b"\0", 1)
        self._events.append(json.loads(message))
        return self._events[-1]

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def open(self, page, width=1100, scripts=True):
        path = Path("page.html").resolve()
        path.write_text(page, "utf-8")
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.send("Emulation.setScriptExecutionDisabled", value=not scripts)
        self._events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._receive()
        if scripts:
            self.value(DRAWN)

    def value(self, expression, **options):
        reply = self.send(
            "Runtime.evaluate",
            expression=expression,
            returnByValue=True,
            awaitPromise=True,
            **options,
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        """Evaluate the expression for each visible element `e` that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{found}.filter(e => e.checkVisibility()).map(e => {expression})")

    def click(self, selector):
        x, y = self.value(f"""{{
            const target = document.querySelector({json.dumps(selector)});
            target.scrollIntoView({{block: "center", inline: "center"}});
            const box = target.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2] }}""")
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, selector, text):
        self.click(selector)
        self.send("Input.insertText", text=text)

    def press_down_arrow(self):
        for kind in ("rawKeyDown", "keyUp"):
            self.send(
                "Input.dispatchKeyEvent", type=kind, key="ArrowDown", windowsVirtualKeyCode=40
            )

    def scrolls_sideways(self):
        root = "document.documentElement"
        return self.value(f"{root}.scrollWidth > {root}.clientWidth")

    def problems(self):
        """Return the script errors, the policy's refusals, and the requests for other files."""
        urls = [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]
        return [
            *self.events("Runtime.exceptionThrown"),
            *(event["entry"]["text"] for event in self.events("Log.entryAdded")),
            *(url for url in urls[1:] if not url.startswith("data:")),
        ]
