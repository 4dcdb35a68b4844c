"""Prints tables as Markdown, and collects each target's verdict."""

import operator

from .chart import draw
from .figures import Figure

RELATIONS = {"at most": operator.le, "at least": operator.ge, "more than": operator.gt}


class Report:
    """Where every section sends its figures."""

    def __init__(self, chart_folder):
        self._chart_folder, self._targets = chart_folder, []
        self.has_wrong_output = False

    def note(self, text):
        print(f"\n{text}", flush=True)

    def table(self, title, rows):
        """Each row maps the same headings to its cells."""
        lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        self.note(f"{title}\n")
        for line in lines:
            print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)

    def chart(self, name, title, lines, points):
        self._chart_folder.mkdir(parents=True, exist_ok=True)
        path = self._chart_folder / f"performance-{name}.svg"
        path.write_text(draw(title, lines, points))
        self.note(f"Drew {path}.")

    def target(self, case, measured, relation, limit, unit, digits=3):
        """The median decides. A range that lies on both sides of the limit is said to."""
        measured = measured if isinstance(measured, Figure) else Figure([measured])
        holds = RELATIONS[relation]
        verdict = "met" if holds(measured.median, limit) else "MISSED"
        if holds(measured.low, limit) != holds(measured.high, limit):
            verdict += ", within noise"
        self._add(case, f"{relation} {limit:g} {unit}", f"{measured:.{digits}f}", verdict)

    def same_output(self, case, is_same):
        self.has_wrong_output |= not is_same
        found, verdict = ("identical", "met") if is_same else ("DIFFERENT", "MISSED")
        self._add(case, "identical output", found, verdict)

    def not_run(self, case, reason):
        self._add(case, "", "", f"not run: {reason}")

    def _add(self, case, target, measured, verdict):
        row = {"Case": case, "Target": target, "Measured": measured, "Verdict": verdict}
        self._targets.append(row)

    def print_targets(self):
        if self._targets:
            self.table("## Targets", self._targets)
