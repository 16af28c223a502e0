"""What `regression tune` prints: each step with its gain and cost, the settings, and whether they hold."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence

from regression.campaigns.tune import writing
from regression.campaigns.tune.campaign import Tuned
from regression.campaigns.tune.search import Step
from regression.campaigns.tune.trials import Trial
from regression.campaigns.tune.tuning import leaves
from regression.core.phrases import plural, printable, shortened
from regression.report import terminal
from regression.report.units import growth

_LONGEST_NAME = 48


def lines(tuned: Tuned) -> list[str]:
    name = f"{tuned.case.name}-{tuned.platform}"
    if tuned.first is None:
        return [f"{name}: the time ran out before the case had run once. Give more --seconds."]
    found = [f"{name} as it is, on {plural(tuned.first.samples, 'sample')}: {_figures(tuned.first)}", ""]
    if len(tuned.steps) > 1:
        found += [*_table(tuned.steps), ""]
    if tuned.changes:
        found += [str(writing.edited("", tuned.changes)).strip(), ""]
        found += _proof(tuned)
    if tuned.checked:
        found += terminal.table([target.entry() for target in tuned.checked])
    found += _conclusion(tuned)
    return [printable(line) for text in found for line in text.split("\n")]


def _figure(name: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.1f} dB" if name == "snr_db" else f"{value:{sign}.4f}"


def _title(name: str) -> str:
    return "SNR" if name == "snr_db" else name


def _figures(trial: Trial) -> str:
    shown = [f"{_title(name)} {_figure(name, value)}" for name, value in trial.figures.items()]
    return ", ".join(shown) or ("equal to float" if trial.passes else "no usable output")


def _label(step: Step) -> str:
    if nodes := step.widened or step.narrowed:
        what = shortened(nodes[0], _LONGEST_NAME) if len(nodes) == 1 else plural(len(nodes), "node")
        return f"{'widen' if step.widened else 'narrow again'} {what}"
    keys = [f"{'.'.join(path)} = {json.dumps(value)}" for path, value in leaves(step.choice)]
    return ", ".join(keys) or "as it is"


def _table(steps: Sequence[Step]) -> list[str]:
    """A change counts from the last step that was kept."""
    last = steps[0].trial
    figures = list(dict.fromkeys(name for step in steps for name in step.trial.figures))
    costs = list(last.costs)
    rows = [[f"Step, on {plural(last.samples, 'sample')}", *map(_title, figures), *costs, ""]]
    errors = []
    for step in steps:
        trial, cells = step.trial, [printable(_label(step))]
        for name in figures:
            value, before = trial.figures.get(name), last.figures.get(name)
            cells.append("" if value is None else _figure(name, value))
            if value is not None and before is not None and trial is not last:
                cells[-1] += f" ({_figure(name, value - before, '+').removesuffix(' dB')})"
        for name in costs:
            if name not in trial.costs or name not in last.costs:
                cells.append("")
            elif trial is last:
                cells.append(f"{trial.costs[name]:,.0f}")
            else:
                cells.append(f"{trial.costs[name] - last.costs[name]:+,.0f}")
        rows.append([*cells, "" if step.is_kept else "failed" if trial.error else "not kept"])
        if trial.error:
            errors.append(f"{_label(step)} failed: {trial.error.splitlines()[0]}")
        if step.is_kept:
            last = trial
    return [*terminal.aligned(rows), *errors]


def _proof(tuned: Tuned) -> Iterator[str]:
    if rest := tuned.on_the_rest:
        yield f"On the {plural(rest.samples, 'sample')} that the search did not use: {_figures(rest)}"
    if tuned.on_all:
        yield f"On all {plural(tuned.on_all.samples, 'sample')}: {_figures(tuned.on_all)}"
    if tuned.costs_after:
        yield f"On hardware: {', '.join(_changed_costs(tuned.costs_before, tuned.costs_after))}"


def _changed_costs(before: Mapping[str, float], after: Mapping[str, float]) -> Iterator[str]:
    for name, value in after.items():
        change = f" ({growth(before[name], value)})" if before.get(name) not in (None, 0, value) else ""
        yield f"{name} {value:,.0f}{change}"


def _conclusion(tuned: Tuned) -> Iterator[str]:
    trials = plural(tuned.trials, "trial")
    if tuned.is_green:
        if tuned.changes:
            yield f"With these settings the case meets its limits. It took {trials}."
        else:
            yield "The case meets its limits as it is."
        verdicts = (verdict for target in tuned.checked for verdict in target.verdicts)
        if any(verdict.outcome == "xpassed" for verdict in verdicts):
            yield "It no longer fails as its [[xfail]] expects, so remove that."
        if tuned.ran_out_of_time:
            yield "The time ran out, so more --seconds may find cheaper settings."
        return
    if tuned.failures:
        yield from (failure.text for failure in tuned.failures)
        if tuned.is_over_budget:
            yield f"Nothing in {trials} meets the limits against float within the budgets."
        else:
            yield "The first integer stage meets its limits, but the run of every stage fails as above."
    elif tuned.on_all is None or tuned.on_all.passes:
        yield "The time ran out before every stage had run with these settings, so they are not proved."
    else:
        yield from filter(None, [tuned.on_all.error, *tuned.on_all.unmet])
        if not tuned.has_choices:
            yield (
                "Nothing meets the limits: the build offers no setting to try. The file fixes its scales, "
                "or the toolchain declares no choices."
            )
        elif tuned.changes:
            yield f"Nothing in {trials} meets the limits. These settings are the best that were found."
        else:
            yield f"Nothing in {trials} meets the limits, or comes closer than the case as it is."
    if tuned.ran_out_of_time:
        yield "Give more --seconds. The builds so far are cached."
