"""Seeded random walks through a user's actions, with a check after each."""

import collections
import random

EPISODE = 100  # actions from a fresh start, so that a failure has a short story


def action(weight):
    def mark(method):
        method.weight = weight
        return method

    return mark


class Walk:
    """Subclasses mark their actions, and define `check`."""

    def __init__(self, seed, tally):
        self.random, self.tally, self.story = random.Random(seed), tally, []

    def pick(self, *choices):
        return self.random.choice(choices)

    def say(self, *words):
        self.story[-1] += "".join(f" {word}" for word in words)

    def take(self, count):
        actions = [method for method in vars(type(self)).values() if hasattr(method, "weight")]
        # Always a whole episode is drawn, so that a shorter run repeats the start of a longer one.
        for method in self.random.choices(actions, [m.weight for m in actions], k=EPISODE)[:count]:
            self.story.append(method.__name__)
            self.tally[method.__name__] += 1
            method(self)
            self.check()


def wander(config, usual_actions, start):
    """`start(seed, tally)` is a context that gives a walk. Returns what happened how often."""
    left, seed = config.getoption("--actions") or usual_actions, config.getoption("--seed")
    tally = collections.Counter()
    while left > 0:
        with start(seed, tally) as walk:
            try:
                walk.take(min(left, EPISODE))
            except BaseException:
                print(f"--seed {seed} --actions {len(walk.story)}:", *walk.story, sep="\n  ")
                raise
        left, seed = left - EPISODE, seed + 1
    print(dict(tally))
    return tally
