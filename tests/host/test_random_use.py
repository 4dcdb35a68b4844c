"""Random use of the real server on the simulated device: each action is a prompt or a button."""

import contextlib

import pytest

from memory_mode.backend.planning.sizes import KB, MB
from support.server import Graph, PromptError
from support.walk import Walk, action, wander
from support.watching import free
from support.workflows import MODES, NONCES, budgeted, model_chain, sample, sampled, scenario

MODELS = ("flux", "flux_fp8", "wan")
STRENGTHS = (None, 0.5, 1.0)
ONE_CALL = {"steps": 1, "cfg": 1.0}
ROOMY = 1 << 30
BUDGETS_KB = (12_500, 16_000), (12_000, 24_000)
ROUNDING = 96 * KB  # the host counts its own weights without the allocator's rounding


class HostUse(Walk):
    def __init__(self, seed, tally, server, references, activations):
        super().__init__(seed, tally)
        self.server, self.references, self.capacity = server, references, ROOMY
        self.activations, self.budget = activations, ()
        self.story.append("start")
        self.branch = self.new_branch()
        self.story.clear()

    def new_policy(self):
        mode = self.pick(*MODES)
        policy = {"mode": mode, "after_use": self.pick("auto", "auto", "keep", "ram", "release")}
        if mode not in ("resident", "swap"):
            policy["vram_budget"] = self.pick("auto", f"{self.random.randint(3500, 7000)} KB")
        if mode != "swap":
            policy["ram_budget"] = self.pick("auto", f"{self.random.randint(1000, 8000)} KB")
        return policy

    def new_lora(self):
        place = self.pick("before", "after")
        return {"before": None, "after": None, place: self.pick(*STRENGTHS)}

    def new_branch(self):
        model = {"name": self.pick(*MODELS), "on_demand": self.pick(True, False)}
        return model | {"policy": self.new_policy()} | self.new_lora()

    def queue(self, *branches, fault=None):
        """Samples the branches in turn. Branches of one loader share its module."""
        self.say(*branches, fault or "", self.budget)
        graph, latents = budgeted(*self.budget) if self.budget else Graph(), []
        for branch in branches:
            model = model_chain(graph, **branch)
            if fault:
                model = graph.add("ProbeFault", model=model, fault=fault, nonce=next(NONCES))
            if latents:
                model = graph.add("ProbeAfter", value=model, after=latents[-1])
            steps = {"steps": 2} if fault else {}  # the fault comes in the second
            latents.append(sample(graph, model, branch["name"], **ONE_CALL | steps))
        before = self.server.call("machine", capacity=self.capacity)["used"]
        try:
            digests = self.server.digests(graph, *latents)
        except PromptError:
            self.server.call("recount", collect=True)  # the host keeps its errors in cycles
            raise
        finally:
            self.check_peak(before, branches)
        for branch, digest in zip(branches, digests, strict=True):
            if branch["policy"] or branch["on_demand"] or self.budget or self.capacity == ROOMY:
                strength = branch["before"] or branch["after"]
                assert digest == self.references[branch["name"], strength], branch
                self.tally["compared"] += 1

    def check_peak(self, before, branches):
        figures = self.server.call("machine")
        assert figures["races"] == []
        if self.budget:
            total = self.server.stats()["budget"]
            assert total["left_to_host"] == []
            assert total["peak_vram_bytes"] == figures["peak"]
            assert self.budget[0] == "auto" or figures["peak"] <= total["vram_bytes"]
            is_named = any(excess["memory"] == "ram" for excess in total["beyond"])
            assert is_named or total["peak_ram_bytes"] <= total["ram_bytes"]
        budgets = [(branch["policy"] or {}).get("vram_budget", "auto") for branch in branches]
        if "auto" not in budgets:
            allowed = sum(int(budget.removesuffix(" KB")) * KB for budget in budgets)
            assert figures["peak"] <= before + allowed + self.activations[branches[0]["name"]]

    def queue_through(self, fault, message):
        """A prompt either gives the right output or fails with `message`; the next one works."""
        self.say(fault)
        self.server.call("plant", **fault)
        try:
            self.queue(self.branch)
        except PromptError as error:
            assert message and message in error.message, error
            self.say("failed")
        finally:
            self.tally[fault["name"]] += bool(self.server.call("plant")["failures"])
        self.check()
        self.queue(self.branch)

    @action(1)
    def run_again(self):
        self.queue(self.branch)

    @action(4)
    def change_policy(self):
        self.branch["policy"] = self.new_policy()
        self.queue(self.branch)

    @action(4)
    def change_budget(self):
        """Each is enough for a `resident` model, and not for two."""
        vram, ram = (self.pick("auto", f"{self.random.randint(*r)} KB") for r in BUDGETS_KB)
        self.budget = self.pick((), (vram, ram), (vram, ram))
        self.branch["policy"] = self.pick(None, self.branch["policy"])
        self.queue(self.branch)

    @action(3)
    def change_lora(self):
        self.branch |= self.new_lora()
        self.queue(self.branch)

    @action(3)
    def change_model(self):
        self.branch = self.new_branch()
        self.queue(self.branch)

    @action(3)
    def run_siblings(self):
        sibling = self.branch | self.new_lora() | {"policy": self.pick(None, self.new_policy())}
        self.queue(*self.random.sample([self.branch, sibling], 2))

    @action(2)
    def cancel(self):
        with pytest.raises(PromptError) as failure:
            self.queue(self.branch, fault=self.pick("cancel", "raise"))
        assert failure.value.was_cancelled or "planted" in failure.value.message

    @action(3)
    def free(self):
        models = [model["id"] for model in self.server.stats()["models"]]
        request = {"to": self.pick("ram", "release")}
        request |= self.pick({}, *({"model": model} for model in models))
        self.say(request)
        assert free(self.server, **request)[0] in (200, 404)  # 404: the host has just dropped it

    @action(1)
    def press_unload(self):
        self.server.unload(forget=self.pick(True, False, False))

    @action(1)
    def drop_the_node_cache(self):
        scenario(self.server, "drop_node_cache")

    @action(2)
    def resize_the_device(self):
        """On a small one, the host evicts to load."""
        self.capacity = self.pick(ROOMY, self.random.randint(12, 16) * MB)
        self.capacity = max(self.capacity, self.server.call("machine")["used"] + MB)
        self.say(self.capacity)

    @action(2)
    def fail_pins(self):
        self.branch["policy"] = self.new_policy()
        self.queue_through({"name": "failing_pins", "nth": self.random.randint(1, 5)}, None)

    @action(2)
    def fail_reads(self):
        self.branch["policy"] = self.new_policy()
        fault = {"name": "failing_reads", "nth": self.random.randint(1, 120)}
        self.queue_through(fault, "could not be read")

    @action(3)
    def run_out_of_memory(self):
        self.branch |= self.pick({}, self.new_lora(), {"policy": self.new_policy()})
        fault = {"name": "failing_allocation", "nth": self.random.randint(1, 1200)}
        self.queue_through(fault, "out of memory")

    def check(self):
        figures = self.server.call("recount")
        models = figures["stats"]["models"]
        assert figures["races"] == []
        assert figures["stats"]["ram"]["pinned_bytes"] == figures["pinned"]
        held = sum(model["held_device_bytes"] for model in models)
        is_all_ours = all(m["owner"] != "comfyui" or not m["held_device_bytes"] for m in models)
        assert held == pytest.approx(figures["used"], abs=4 * KB if is_all_ours else ROUNDING)
        for model in models:
            for memory, budget in (("device", "vram_budget_bytes"), ("ram", "ram_budget_bytes")):
                if model["owner"] != "comfyui" and model["effective_mode"] is not None:
                    assert model[f"peak_{memory}_bytes"] <= model[budget], model


def test_random_use(request, sim):
    references, activations = {}, {}
    for name in MODELS:
        for strength in STRENGTHS:
            references[name, strength] = sampled(sim, name, sampler=ONE_CALL, before=strength)
        loaded = sim.call("machine", capacity=ROOMY)["used"]
        sampled(sim, name, sampler=ONE_CALL | {"steps": 2}, before=STRENGTHS[-1])
        activations[name] = sim.call("machine")["peak"] - loaded  # as stock needs, all loaded
    print(activations)
    assert len(set(references.values())) == len(references)

    @contextlib.contextmanager
    def start(seed, tally):
        sim.unload()
        yield HostUse(seed, tally, sim, references, activations)
        sim.unload()
        figures = sim.call("machine")
        assert (figures["used"], figures["pinned"], sim.stats()["models"]) == (0, 0, [])

    assert wander(request.config, 20, start)["compared"]
