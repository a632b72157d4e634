"""Holds what `families.py` found for each family, and writes it as the manual's table."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

START, END = "<!-- families: start -->", "<!-- families: end -->"
FAULTS = "WRONG", "crashed", "hung"
_VERSIONS = f"transformers {version('transformers')} and torch {version('torch').split('+')[0]}"


@dataclass
class Outcome:
    verdict: str  # "exact", "refused", "not tested", or one of `FAULTS`
    detail: str = ""  # the reason, or the largest difference
    trace: str = ""


@dataclass
class Result:
    family: str
    alone: Outcome  # one process, against transformers
    axes: dict[str, Outcome] = field(default_factory=dict)  # two ranks, against one process
    packed: bool = False
    notes: list[str] = field(default_factory=list)  # the shortcuts that the probe turned down

    def axes_that_are(self, verdict: str) -> list[str]:
        return [axis for axis, outcome in self.axes.items() if outcome.verdict == verdict]

    @property
    def faults(self) -> dict[str, Outcome]:
        outcomes = {"one process": self.alone} | self.axes
        return {where: outcome for where, outcome in outcomes.items() if outcome.verdict in FAULTS}

    def describe(self) -> str:
        line = f"{self.family}: {self.alone.verdict}"
        if self.alone.verdict == "exact":
            line += ", packed" if self.packed else ", not packed"
            line += f"; exact under {' '.join(self.axes_that_are('exact')) or 'no axis'}"
        elif self.alone.verdict not in FAULTS:
            line += f": {self.alone.detail}"
        faults = [f"  {where} {o.verdict}: {o.detail[:300]}" for where, o in self.faults.items()]
        return "\n".join([line, *faults])


def load_results(path: Path) -> dict[str, Result]:
    """Results from other versions of the libraries are dropped, as a table names only one."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    results = {}
    for values in stored.get(_VERSIONS, []):
        axes = {axis: Outcome(**outcome) for axis, outcome in values["axes"].items()}
        outcomes = {"alone": Outcome(**values["alone"]), "axes": axes}
        results[values["family"]] = Result(**values | outcomes)
    return results


def save_results(path: Path, results: dict[str, Result]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({_VERSIONS: [asdict(r) for r in results.values()]}, indent=1))


def summary(results: list[Result]) -> str:
    verdicts = Counter(result.alone.verdict for result in results)
    axes = Counter(axis for result in results for axis in result.axes_that_are("exact"))
    wrong = sum(bool(result.faults) for result in results)
    return (
        f"Of {len(results)} families, with {_VERSIONS}: "
        f"{', '.join(f'{count} {verdict}' for verdict, count in verdicts.most_common())}. "
        f"Packed: {sum(result.packed for result in results)}. "
        f"Exact under {', '.join(f'{axis}: {n}' for axis, n in axes.items()) or 'no axis'}. "
        f"Wrong, crashed or hung on any layout: {wrong}."
    )


def table(results: list[Result]) -> str:
    lines = [summary(results), "", "| Family | Result | Packed | Axes |", "|---|---|---|---|"]
    for result in sorted(results, key=lambda result: result.family):
        verdict, packed = result.alone.verdict, "yes" if result.packed else "no"
        if verdict != "exact":
            verdict, packed = f"{verdict}: {_short(result.alone.detail)}", ""
        axes = [
            axis if outcome.verdict == "exact" else f"**{axis} {outcome.verdict}**"
            for axis, outcome in result.axes.items()
            if outcome.verdict != "refused"
        ]
        lines.append(f"| `{result.family}` | {verdict} | {packed} | {' '.join(axes)} |")
    return "\n".join(lines)


def _short(reason: str) -> str:
    """Keeps what a message says is the matter, without its recipe key or its advice."""
    matter = re.split(r"[.;] ", re.sub(r"^model[\w.]*: ", "", reason))[0]
    return matter.replace("|", "/")


def write_table(page: Path, results: list[Result]) -> None:
    """Replaces the text between the markers. A page without them gets them at its end."""
    text = page.read_text("utf-8") if page.exists() else ""
    if START not in text:
        text += f"\n{START}\n{END}\n"
    before, after = text.partition(START)[0], text.partition(END)[2]
    page.write_text(f"{before}{START}\n{table(results)}\n{END}{after}", "utf-8")
