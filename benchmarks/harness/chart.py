"""Draws step time against memory as an SVG."""

import math
from html import escape

WIDTH, HEIGHT = 800, 400
LEFT, RIGHT, TOP, BOTTOM = 60, 560, 40, 350
COLOURS = ("#0072b2", "#444444", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def draw(title, lines, points):
    """Both map a name to (megabytes, time) pairs. A name after a comma shares a colour."""
    series = lines | points
    pairs = [pair for pairs in series.values() for pair in pairs]
    x_ticks, y_ticks = (_ticks(max(values)) for values in zip(*pairs, strict=True))

    def place(x, y):
        across, up = x / x_ticks[-1] * (RIGHT - LEFT), y / y_ticks[-1] * (BOTTOM - TOP)
        return round(LEFT + across, 1), round(BOTTOM - up, 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', _text(LEFT, 22, title)]
    parts += _axes(x_ticks, y_ticks, place)
    families = list(dict.fromkeys(name.partition(",")[0] for name in series))
    for row, (name, pairs) in enumerate(series.items()):
        family = name.partition(",")[0]
        colour = COLOURS[families.index(family) % len(COLOURS)]
        places = [place(*pair) for pair in sorted(pairs)]
        if name in lines:
            path = " ".join(f"{x},{y}" for x, y in places)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
        key_y, fill = TOP + 20 * row, colour if name == family else "white"
        for x, y in (*places, (RIGHT + 30, key_y)):
            parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{fill}" stroke="{colour}"/>')
        parts.append(_text(RIGHT + 42, key_y + 4, name))
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _axes(x_ticks, y_ticks, place):
    for tick in x_ticks:
        yield _text(place(tick, 0)[0], BOTTOM + 18, f"{tick:g}", "middle")
    for tick in y_ticks:
        y = place(0, tick)[1]
        yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#dddddd"/>'
        yield _text(LEFT - 8, round(y + 4, 1), f"{tick:g}", "end")
    yield _text((LEFT + RIGHT) / 2, BOTTOM + 40, "Peak memory, MB", "middle")
    label = _text(-(TOP + BOTTOM) / 2, 18, "Step time, x resident", "middle")
    yield f'<g transform="rotate(-90)">{label}</g>'


def _ticks(largest):
    power = 10 ** math.floor(math.log10(largest / 7))
    step = next(power * m for m in (1, 2, 5, 10) if largest / (power * m) <= 7)
    return [index * step for index in range(math.ceil(largest / step) + 1)]


def _text(x, y, text, anchor="start"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
