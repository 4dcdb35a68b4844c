"""Does what a user or another program would, at an exact layer of an exact step."""

import contextlib
import importlib
import json
import os
import urllib.request
from unittest import mock

import comfy.model_base
import comfy.ops
from aiohttp import web
from server import PromptServer

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Script:
    """A deed is a `post`, `capacity` or `ram_surplus`, at a `layer` of a `step` or at its end."""

    def __init__(self, deeds, machine, url):
        self._deeds, self._machine, self._url = deeds, machine, url
        self._layer, self._surplus = None, mock.Mock(return_value=1 << 33)
        self.steps = []  # for each, its peak of VRAM, and what the models had held and read
        self.patches = contextlib.ExitStack()
        base, every_op = comfy.model_base.BaseModel, comfy.ops.run_every_op
        apply_model = base._apply_model

        def step(model, latent, *args, **kwargs):
            with contextlib.nullcontext() if latent.is_meta else self._step():
                return apply_model(model, latent, *args, **kwargs)

        self.patches.enter_context(mock.patch.object(base, "_apply_model", step))
        layer = lambda: (self._before_layer(), every_op())  # noqa: E731
        self.patches.enter_context(mock.patch.object(comfy.ops, "run_every_op", layer))
        if any("ram_surplus" in deed for deed in deeds):
            name = "memory_mode.backend.hardware.ram.surplus_bytes"
            self.patches.enter_context(mock.patch(name, lambda: self._surplus() - _held("ram")))

    @contextlib.contextmanager
    def _step(self):
        self._restart_peak()
        self.steps.append({"device": _held("device"), "ram": _held("ram")})
        self.steps[-1]["read"] = sum(model.stats()["disk_read_bytes"] for model in _ours())
        self._layer = 0
        try:
            yield
        finally:
            self._layer, self.steps[-1]["peak"] = None, self._restart_peak()
            self._do_what_is_due()

    def _restart_peak(self):
        if os.environ["PROBE_DEVICE"] == "gpu":
            return None  # a real card's only record of its peak is torch's, which the budget uses
        if self._machine is None:
            peak = _stand_in().figures()["peak"]
            _stand_in().reset()
            return peak
        card = self._machine.cards[0]
        peak, card.peak = card.peak, card.used
        return peak

    def _before_layer(self):
        if self._layer is not None:
            self._layer += 1
            self._do_what_is_due()

    def _do_what_is_due(self):
        for deed in self._deeds:
            if (deed["step"], deed.get("layer")) == (len(self.steps), self._layer):
                self.do(deed)

    def do(self, deed):
        if "post" in deed:
            route, body = deed["post"]
            headers = {"Content-Type": "application/json"}
            OPENER.open(
                urllib.request.Request(self._url + route, json.dumps(body).encode(), headers)
            )
        elif "ram_surplus" in deed:
            self._surplus.return_value = deed["ram_surplus"]
        elif self._machine is None:
            _stand_in().reset(capacity=deed["capacity"])
        else:
            self._machine.cards[0].capacity = deed["capacity"]


def _stand_in():
    return importlib.import_module("support.stand_in.machine")


def _ours():
    return importlib.import_module("memory_mode.backend.manager.manager").MANAGER.ours()


def _held(memory):
    return sum(getattr(model, f"{memory}_bytes") for model in _ours())


def add_route(machine):
    running = []

    @PromptServer.instance.routes.post("/probe/meanwhile")
    async def meanwhile(request):
        """Does a deed `now`. Otherwise ends the last script, gives its steps, and begins one."""
        wish = await request.json()
        if "now" in wish:
            running[0].do(wish["now"])
            return web.json_response([])
        steps = running[0].steps if running else []
        while running:
            running.pop().patches.close()
        if "deeds" in wish:
            running.append(Script(wish["deeds"], machine, f"http://{request.host}"))
        return web.json_response(steps)
