"""Headless Chromium, driven through the DevTools protocol over a pipe."""

import base64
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
        self._scripts = True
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

    def open(self, page, width=1100, scripts=True, theme="light", media=""):
        path = Path("page.html").resolve()
        path.write_text(page, "utf-8")
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.send("Emulation.setScriptExecutionDisabled", value=not scripts)
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.send("Emulation.setEmulatedMedia", media=media, features=features)
        self._scripts = scripts
        self.visit(path.as_uri())

    def visit(self, url):
        self._navigate("Page.navigate", url=url)

    def reload(self):
        self._navigate("Page.reload")

    def go(self, steps):
        """Press the browser's Back (-1) or Forward (1)."""
        history = self.send("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] + steps]
        self._navigate("Page.navigateToHistoryEntry", entryId=entry["id"])

    def _navigate(self, method, **parameters):
        self._events.clear()
        self.send(method, **parameters)
        while not (
            self.events("Page.loadEventFired")
            or self.events("Page.navigatedWithinDocument")
            or self.is_from_cache()
        ):
            self._receive()
        if self._scripts:
            self.value(DRAWN)

    def is_from_cache(self):
        """Return whether the page came back alive from the back/forward cache."""
        kinds = [event["type"] for event in self.events("Page.frameNavigated")]
        return "BackForwardCacheRestore" in kinds

    def frame(self):
        """Return the options with which `value`, `each` and `click` look into the last iframe."""
        return {"contextId": self.events("Runtime.executionContextCreated")[-1]["context"]["id"]}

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

    def each(self, selector, expression="e.textContent", **options):
        """Evaluate the expression for each visible element `e` that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        visible = f"{found}.filter(e => e.checkVisibility())"
        return self.value(f"{visible}.map(e => {expression})", **options)

    def click(self, selector, **options):
        """An iframe must lie at the page's corner."""
        middle = f"""{{
            const target = document.querySelector({json.dumps(selector)});
            target.scrollIntoView({{block: "center", inline: "center"}});
            const [box] = target.getClientRects();
            [box.x + box.width / 2, box.y + box.height / 2] }}"""
        x, y = self.value(middle, **options)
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

    def pasted(self):
        """Return what the clipboard holds. This leaves the page."""
        self.open("<textarea></textarea>")
        self.click("textarea")
        self.send("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self.each("textarea", "e.value")[0]

    def printed_on_a4(self):
        """Return the text on the paper, without any white space."""
        if not shutil.which("pdftotext"):
            pytest.skip("pdftotext is not installed")
        pdf = base64.b64decode(
            self.send("Page.printToPDF", paperWidth=8.27, paperHeight=11.69)["data"]
        )
        text = subprocess.check_output(["pdftotext", "-raw", "-", "-"], input=pdf)
        return "".join(text.decode().split())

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
