"""Random use of the real server on the simulated device: each action is a prompt or a button."""

import collections
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from memory_mode.backend.planning.sizes import KB, MB
from support import clips
from support.server import Graph, PromptError
from support.walk import Walk, action, wander
from support.watching import free, meanwhile, pause, pausing, settings, typing, until
from support.workflows import (
    LATENTS,
    MODES,
    NONCES,
    budgeted,
    inputs,
    model_chain,
    sample,
    scenario,
)

MODELS = ("flux", "flux_fp8", "wan")
STRENGTHS = (None, 0.5, 1.0)
ROOMY = 1 << 30
BUDGETS_KB = (12_500, 16_000), (12_500, 16_000), (12_000, 24_000)
ROUNDING = 96 * KB  # the host counts its own weights without the allocator's rounding
CARDS = {"main": ["sim:0"], "second": ["sim:1"], "split": ["sim:0", "sim:1"]}


def kilobytes(text):
    return int(text.removesuffix(" KB")) * KB


def sampling(graph, name, cards="main", counts=False, fault=None, wait_for=None, **chain):
    """Each card that takes part sees the same calls."""
    model = model_chain(graph, name, **chain)
    positive = given = inputs(graph, LATENTS[name.partition("_")[0]])
    if cards == "second":
        model = graph.add("SelectModelDevice", model=model, device="gpu:1")
    elif cards == "split":
        model = graph.add("MultiGPU_WorkUnits", model=model, max_gpus=2)
        positive = graph.add("ConditioningCombine", conditioning_1=given, conditioning_2=given)
    if fault:
        model = graph.add("ProbeFault", model=model, fault=fault, nonce=next(NONCES))
    elif counts:
        model = graph.add("ProbeCountingPatches", model=model, nonce=next(NONCES))
    if wait_for:
        model = graph.add("ProbeAfter", value=model, after=wait_for)
    steps = 2 if fault else 3 if counts else 1  # the fault comes in the second
    return sample(graph, model, name, cfg=1.0, steps=steps, positive=positive, given=given)


def edited(how):
    return lambda graph: [clips.enlarged_and_blended(graph, clips.frames(graph, "8 256 256", how))]


class HostUse(Walk):
    def __init__(self, seed, tally, server, calls, activations):
        super().__init__(seed, tally)
        self.server, self.capacity = server, ROOMY
        self.digests = {}  # by all that may decide the output
        self.calls, self.activations, self.budget = calls, activations, ()
        self.vram_budgets = ()  # of each card
        self.clip = clips.digests(server, edited("fill"))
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
        model |= {"cards": self.pick("main", *CARDS), "counts": self.pick(True, False)}
        return model | {"policy": self.new_policy()} | self.new_lora()

    def queue(self, *branches, fault=None):
        """Samples the branches in turn. Branches of one loader share its module."""
        self.say(*branches, fault or "", self.budget)
        if any(branch["cards"] == "split" for branch in branches):
            # Split patchers die in cycles, and leave entries on which the host's own node crashes.
            if self.server.call("dead_entries"):
                self.server.unload()
        graph, latents = budgeted(*self.budget) if self.budget else Graph(), []
        for branch in branches:
            earlier = latents[-1] if latents else None
            latents.append(sampling(graph, fault=fault, wait_for=earlier, **branch))
        self.server.call("machine", capacity=self.capacity, second_capacity=self.capacity)
        before, digests = self.server.call("cards"), None
        try:
            digests = self.server.digests(graph, *latents)
        except PromptError:
            self.server.call("recount", collect=True)  # the host keeps its errors in cycles
            raise
        finally:
            self.check_peaks(before, branches)
            self.check_calls(branches, is_complete=digests is not None)
        for branch, digest in zip(branches, digests, strict=True):
            if branch["policy"] or branch["on_demand"] or self.budget or self.capacity == ROOMY:
                cards = "split" if branch["cards"] == "split" else "main"
                kind = branch["name"], cards, branch["counts"], branch["before"] or branch["after"]
                assert digest == self.digests.setdefault(kind, digest), branch
                self.tally["compared"] += 1

    def compare_with_stock(self):
        """Only at the end, since these prompts would push the walk's models out of the cache."""
        self.server.unload()
        self.server.call("machine", capacity=ROOMY, second_capacity=ROOMY)
        for (*kind, strength), digest in self.digests.items():
            graph = Graph()
            (stock,) = self.server.digests(graph, sampling(graph, *kind, before=strength))
            assert digest == stock, (kind, strength, self.story)
        self.server.call("seen")
        whole = [digest for kind, digest in self.digests.items() if kind[1] == "main"]
        assert len(set(whole)) == len(whole)

    def check_calls(self, branches, is_complete):
        """A prompt that fails has made the first of stock's calls, and none of them twice."""
        seen, wanted = self.server.call("seen"), collections.defaultdict(list)
        for branch in (branch for branch in branches if branch["counts"]):
            for card in CARDS[branch["cards"]]:
                wanted[card] += self.calls[branch["name"]]
        if not is_complete:
            wanted = {card: wanted[card][: len(calls)] for card, calls in seen.items()}
        assert seen == wanted
        self.tally["counted"] += bool(seen)

    def check_peaks(self, before, branches):
        assert self.server.call("machine")["races"] == []
        cards = self.server.call("cards")
        self.tally["on the second card"] += cards[1]["peak"] > before[1]["used"]
        if self.budget:
            total = self.server.stats()["budget"]
            assert total["left_to_host"] == []
            if all(branch["cards"] == "main" for branch in branches):
                assert len(total["cards"]) == 1 and cards[1]["peak"] == before[1]["used"]
            for told, card, was, typed in zip(
                total["cards"], cards, before, self.vram_budgets, strict=False
            ):
                # Until its first model arrives, a card has what earlier prompts left there.
                assert told["peak_vram_bytes"] == card["peak"] or card["peak"] == was["used"]
                if typed != "auto":
                    assert told["peak_vram_bytes"] <= told["vram_bytes"] == kilobytes(typed)
            is_named = any(excess["memory"] == "ram" for excess in total["beyond"])
            assert is_named or total["peak_ram_bytes"] <= total["ram_bytes"]
        budgets = [(branch["policy"] or {}).get("vram_budget", "auto") for branch in branches]
        if "auto" not in budgets:
            activations = max(self.activations[b["name"], b["cards"] == "split"] for b in branches)
            for card, was in zip(cards, before, strict=True):
                assert card["peak"] <= was["used"] + sum(map(kilobytes, budgets)) + activations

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
        first, other, ram = (self.pick("auto", f"{self.random.randint(*r)} KB") for r in BUDGETS_KB)
        second = self.pick(first, other)
        vram = first if first == second else f"gpu:0 = {first}; gpu:1 = {second}"
        self.vram_budgets = first, second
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
    def change_cards(self):
        self.branch["cards"] = self.pick(*CARDS)
        self.queue(self.branch)

    @action(3)
    def run_siblings(self):
        sibling = self.branch | self.new_lora() | {"policy": self.pick(None, self.new_policy())}
        sibling["cards"] = self.pick(self.branch["cards"], *CARDS)
        self.queue(*self.random.sample([self.branch, sibling], 2))

    @action(2)
    def cancel(self):
        with pytest.raises(PromptError) as failure:
            self.queue(self.branch, fault=self.pick("cancel", "raise"))
        assert failure.value.was_cancelled or "planted" in failure.value.message

    @action(4)
    def disturb(self):
        """A pause, a figure typed in the panel, or another program comes in the first step."""
        self.branch |= {"counts": True, "cards": self.pick("main", "second")}
        layer, budget = self.random.randint(1, 30), self.budget
        figure = f"{self.random.randint(*BUDGETS_KB[0])} KB"
        deeds = [pausing(1, layer), typing(1, layer, vram_budget=figure)]
        deeds += [{"step": 1, "ram_surplus": -(1 << 33)}, {"step": 2, "ram_surplus": 1 << 33}]
        deeds = self.pick(deeds[:1], deeds[1:2], deeds[2:], deeds)
        self.say(deeds)
        self.budget, figures = (), {"vram_budget": self.pick("auto", "16 MB"), "ram_budget": "auto"}
        with (
            ThreadPoolExecutor(1) as thread,
            settings(self.server, **figures),
            meanwhile(self.server, *deeds),
        ):
            running = thread.submit(self.queue, self.branch)
            until(lambda: running.done() or self.server.stats()["pause"] == "paused", 120)
            if not running.done():
                self.tally["paused"] += 1
                assert [card["used"] for card in self.server.call("cards")] == [0, 0]
            pause(self.server, False)
            running.result()
        self.budget = budget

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
        self.capacity = max(self.capacity, *(c["used"] + MB for c in self.server.call("cards")))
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
        """The patches show that a step which has run out is not repeated."""
        self.branch |= self.pick({}, self.new_lora(), {"policy": self.new_policy()})
        self.branch["counts"] = True
        fault = {"name": "failing_allocation", "nth": self.random.randint(1, 1200)}
        self.queue_through(fault, "out of memory")

    @action(4)
    def spill_frames(self):
        """The models of earlier prompts give way to them, and must then run as before."""
        build = edited(self.pick("fill", "stack", "cat", "fromiter"))
        budget = f"{self.random.randint(16, 96)} MB"
        full = {"room": self.random.randint(0, 100) * MB}
        disk = self.pick({}, full, {"cancel_at": self.random.randint(1, 4)})
        self.say(budget, disk)
        self.server.call("disk", **disk)
        self.server.call("count_ram", whole_process=True)
        try:
            assert clips.digests(self.server, build, budget) == self.clip
            self.tally["spilled"] += bool(self.server.stats()["budget"]["written_bytes"])
        except PromptError as error:
            assert error.was_cancelled if "cancel_at" in disk else "disk has only" in error.message
            self.tally[f"spilling stopped by {[*disk]}"] += 1
        finally:
            self.server.call("count_ram", whole_process=False)
            self.server.call("disk")
        self.check()
        self.queue(self.branch)

    def check(self):
        figures = self.server.call("recount")
        models = figures["stats"]["models"]
        assert figures["races"] == []
        assert figures["stats"]["ram"]["pinned_bytes"] == figures["pinned"]
        is_all_ours = all(m["owner"] != "comfyui" or not m["held_device_bytes"] for m in models)
        for number, card in enumerate(self.server.call("cards")):
            held = sum(m["held_device_bytes"] for m in models if m["device"] == f"sim:{number}")
            assert held == pytest.approx(card["used"], abs=4 * KB if is_all_ours else ROUNDING)
        for model in models:
            for memory, budget in (("device", "vram_budget_bytes"), ("ram", "ram_budget_bytes")):
                if model["owner"] != "comfyui" and model["effective_mode"] is not None:
                    assert model[f"peak_{memory}_bytes"] <= model[budget], model


def test_random_use(request, sim):
    calls, activations = {}, {}
    for name, cards in itertools.product(MODELS, ("main", "split")):
        sim.unload()
        for _ in range(2):  # the second run finds all loaded
            sim.call("machine", capacity=ROOMY, second_capacity=ROOMY)
            graph, loaded = Graph(), sim.call("machine")["used"]
            sim.digests(graph, sampling(graph, name, cards, counts=True, before=STRENGTHS[-1]))
            calls[name] = sim.call("seen")["sim:0"]
        activations[name, cards == "split"] = sim.call("machine")["peak"] - loaded
    print(activations)

    @contextlib.contextmanager
    def start(seed, tally):
        sim.unload()
        sim.call("machine", second_capacity=ROOMY)
        try:
            yield (walk := HostUse(seed, tally, sim, calls, activations))
            walk.compare_with_stock()
        finally:
            sim.unload()
            pinned = sim.call("machine", second_capacity=0)["pinned"]
        used = [card["used"] for card in sim.call("cards")]
        assert (used, pinned, sim.stats()["models"]) == ([0, 0], 0, [])
        assert sim.call("disk")["scratch_bytes"] == 0

    tally = wander(request.config, 20, start)
    assert tally["compared"] and tally["counted"] and tally["on the second card"]
    assert tally["spill_frames"]
