"""The fewest bytes of weights that any schedule must move, from the order of their uses."""

import heapq
import math


def moved_bytes(uses, vram, beside=0, counted_from=0, counted_to=math.inf):
    """Into a memory of `beside` bytes and what activations leave of `vram`.

    Each use is a layer, its bytes and the activations' bytes. What is needed last leaves first,
    a byte at a time, which is the best that can be done (Belady, 1966).
    """
    next_use, following = {}, []
    for position in reversed(range(len(uses))):
        following.append(next_use.get(uses[position][0], math.inf))
        next_use[uses[position][0]] = position
    held, latest_first, total, moved = {}, [], 0, 0
    for position, (layer, nbytes, activations) in enumerate(uses):
        missing = nbytes - held.get(layer, 0)
        moved += missing * (counted_from <= position < counted_to)
        held[layer], total, next_use[layer] = nbytes, total + missing, following.pop()
        heapq.heappush(latest_first, (-next_use[layer], layer))
        while (excess := total - beside - max(vram - activations, 0)) > 0:
            when, other = latest_first[0]
            leaving = min(held[other], excess) * (next_use[other] == -when)
            held[other], total = held[other] - leaving, total - leaving
            if leaving < excess:
                heapq.heappop(latest_first)
    return moved


def moved_bytes_when_repeated(uses, vram, beside=0):
    """Of one prompt in an endless row of such prompts."""
    return moved_bytes(uses * 3, vram, beside, len(uses), 2 * len(uses))
