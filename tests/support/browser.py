"""Drive Chromium with real input events, by its DevTools protocol. That runs over a pipe, so no port is opened."""

import base64
import json
import os
import select
import shutil
import subprocess

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

PATIENCE_S = 120
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-features=IsolateSandboxedIframes",  # so that one connection sees into a notebook's frame
    "--remote-debugging-pipe",
]
KEY_CODES = {"Tab": 9, "Enter": 13, " ": 32, "PageUp": 33, "PageDown": 34, "End": 35, "Home": 36}
KEY_CODES |= {"ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
SHIFT = 8


class Browser:
    """One tab. Selectors and scripts apply to the innermost frame of what was opened last."""

    def __init__(self, profile):
        # Chromium reads descriptor 3 and writes descriptor 4.
        shell = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*shell, *FLAGS, f"--user-data-dir={profile}", "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread = b""
        self._calls = 0
        self._events = []
        self._session = {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime"):
            self._call(f"{domain}.enable")
        self._call("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self):
        self._process.stdin.close()  # At that, Chromium ends.
        try:
            self._process.wait(PATIENCE_S)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def open(self, path, width=1280, height=900, theme="light"):
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
        self._events.clear()
        self._call("Page.navigate", url=path.as_uri())
        while "Page.loadEventFired" not in self._events:
            self._receive()
        outer = self._call("Page.getFrameTree")["frameTree"]
        inner = outer.get("childFrames", [outer])[0]
        self._outer, self._inner = (
            self._call("Page.createIsolatedWorld", frameId=tree["frame"]["id"])["executionContextId"]
            for tree in (outer, inner)
        )

    def evaluate(self, script, outside=False):
        """With `outside`, in the page around the frame."""
        context = self._outer if outside else self._inner
        answer = self._call("Runtime.evaluate", expression=script, contextId=context, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, script):
        """What `script` gives for each `node` that matches."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => {script})")

    def texts(self, selector):
        return self.each(selector, "node.textContent")

    def hover(self, selector, text="", across=0.5):
        """Move the mouse to the first match that has `text`, and give the point."""
        x, y = self.evaluate(f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const node = all.find((node) => node.textContent.includes({json.dumps(text)}));
            node.scrollIntoView({{block: "center"}});
            const box = node.getBoundingClientRect();
            [box.left + box.width * {across}, box.top + box.height / 2];
        }}""")
        frame = "document.querySelector('iframe')?.getBoundingClientRect().toJSON() ?? {x: 0, y: 0}"
        corner = self.evaluate(frame, outside=True)
        point = {"x": corner["x"] + x, "y": corner["y"] + y}
        self._call("Input.dispatchMouseEvent", type="mouseMoved", **point)
        return point

    def click(self, selector, text="", across=0.5):
        point = self.hover(selector, text, across)
        for type in ("mousePressed", "mouseReleased"):
            self._call("Input.dispatchMouseEvent", type=type, button="left", clickCount=1, **point)

    def press(self, *keys, shift=False):
        for key in keys:
            event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": SHIFT * shift}
            self._call("Input.dispatchKeyEvent", type="keyDown", text={"Enter": "\r", " ": " "}.get(key, ""), **event)
            self._call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._call("Page.captureScreenshot")["data"]))

    def _call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        """The next message. An error in one of the page's scripts fails the test."""
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE_S)[0], "Chromium does not answer"
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        assert message.get("method") != "Runtime.exceptionThrown", message
        self._events.append(message.get("method"))
        return message
