"""Seeded damage to sound inputs. FUZZ_TIMES=100 makes a run a hundred times as long."""

import os
import random
import re

TIMES = int(os.environ.get("FUZZ_TIMES", 1))
_TOKEN = re.compile(rb'"[^"]*"|[\w.]+|.', re.DOTALL)
_ODD_VALUES = [
    *b'0 1 2 -1 1.5 1e999 NaN true null "" "0" [] {} [[]] [0] [0,0] "F4" "U8" max'.split(),
    *(rb'"\ud800"', rb'"\u0000"', b"9" * 19, b"9" * 5000, b"[" * 1500, b"\xff", b"\0"),
    *(text.encode() for text in (" ", "\n", "²", "٣", "\u2028", ":", " - ", ",", "%")),
]


def mutations(seeds, count):
    """Whole tokens are swapped more often than bytes, so that many results still parse."""
    chance = random.Random(0)
    for _ in range(count * TIMES):
        tokens = _TOKEN.findall(chance.choice(seeds))
        for _ in range(chance.choice([1, 1, 1, 2, 4])):
            words = [index for index, token in enumerate(tokens) if token.strip(b'{}[],:" ')]
            at = chance.choice(words if words and chance.random() < 0.7 else range(len(tokens)))
            odd, other = chance.choice(_ODD_VALUES), chance.choice(tokens)
            tokens[at] = chance.choice(
                [odd, odd, other, b"", tokens[at] + odd, chance.randbytes(1)]
            )
        yield b"".join(tokens)
