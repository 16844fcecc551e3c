"""`mpool replay --compare`: one scenario under several limits, to size a cache."""

import math
from itertools import product

from leakcheck._spi import InputError, format_size
from mpool._tools.common.terminal import say, say_table
from mpool._tools.scenario.run.files import Found
from mpool._tools.scenario.run.runner import Result, run_file
from mpool._tools.scenario.steps.machine import Conditions

MAX_COMBINATIONS = 256
_COLUMNS = ("Hit rate", "Hits", "Misses", "Evictions", "Refused", "Peak pinned")

# For each setting, its values as they were typed and as they were read.
Choices = dict[str, list[tuple[str, object]]]


def _figures(result: Result) -> list[str]:
    stats = result.outcome.stats
    hits, misses = stats.get("hits", 0), stats.get("misses", 0)
    rate = f"{hits / (hits + misses):.1%}" if hits + misses else "-"
    counts = (hits, misses, stats.get("evictions", 0), stats.get("refusals", 0))
    return [rate, *(f"{count:,}" for count in counts), format_size(stats.get("peak_registered_bytes", 0))]


def compare(file: Found, conditions: Conditions, choices: Choices, timeout: float) -> Result:
    """Prints the table. Returns the first replay that did not pass, or else the last."""
    if math.prod(map(len, choices.values())) > MAX_COMBINATIONS:
        raise InputError(f"--compare makes more than the limit of {MAX_COMBINATIONS} combinations")
    rows = [[*choices, *_COLUMNS]]
    for combination in product(*choices.values()):
        settings = {
            **conditions.settings,
            **{name: value for name, (_, value) in zip(choices, combination, strict=True)},
        }
        result = run_file(file, conditions._replace(settings=settings, measures_only=True), timeout)
        if result.outcome.verdict != "PASS":
            return result
        rows.append([*(text for text, _ in combination), *_figures(result)])
    say(file.title)
    say_table(rows)
    return result._replace(outcome=result.outcome._replace(reports=()))
