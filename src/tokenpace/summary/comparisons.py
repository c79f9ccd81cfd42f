"""Each variant against its baseline, case by case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from tokenpace.commands import COMMANDS
from tokenpace.metrics.comparable import comparable, phases_differ
from tokenpace.metrics.failures import row_failure
from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import values
from tokenpace.records import Case, Loaded, Run, Trial
from tokenpace.stats.speedups import Speedup
from tokenpace.summary import outputs, sentences
from tokenpace.summary.schema import Comparison, Figures, Finding, Warning


@dataclass(frozen=True)
class VariantResults:
    """One variant of one run, and its name in the summary."""

    run: Run
    variant: str
    label: str

    @property
    def loaded(self) -> Loaded:
        return self.run.loaded.get(self.variant) or Loaded({})

    def trials(self, case: Case) -> list[Trial]:
        return self.run.trials(self.variant, case)

    def was_measured(self, case: Case) -> bool:
        return bool(self.trials(case)) and not row_failure(self.run, self.variant, case)


# Gives a variant's speedup over the baseline in one case, by one metric.
Estimator = Callable[[VariantResults, VariantResults, Case, Metric], Speedup | None]


def add_comparisons(
    figures: Figures,
    baseline: VariantResults,
    variant: VariantResults,
    cases: Sequence[Case],
    estimate: Estimator,
    margin: float,
) -> None:
    """Add the comparisons, findings and warnings of one variant against its baseline."""
    both, all_marks = (baseline, variant), outputs.Fingerprints()
    cases = [case for case in cases if all(one.was_measured(case) for one in both)]
    repeatable = all(outputs.is_repeatable(one.loaded.settings) for one in both)
    one_vocabulary = not cases or len({one.loaded.vocabulary for one in both} - {None}) < 2
    for case in cases:
        metrics = comparable(baseline.run.experiment.command, baseline.trials(case), variant.trials(case))
        speedups = {metric.name: estimate(baseline, variant, case, metric) for metric in metrics}
        found = [_comparison(baseline, variant, case, name, one, margin) for name, one in speedups.items() if one]
        if not found:
            continue
        marks = outputs.fingerprints(baseline.trials(case), variant.trials(case))
        all_marks |= marks
        memory = _memory_ratio(baseline, variant, case)
        figures["comparisons"] += found
        figures["findings"].append(
            Finding(
                baseline=baseline.label,
                variant=variant.label,
                case=case.sizes(),
                memory_ratio=memory,
                outputs=outputs.agreement(marks) if repeatable and one_vocabulary else None,
                text=sentences.finding(found, memory),
            )
        )
    figures["warnings"] += _output_warnings(baseline, variant, all_marks, repeatable, one_vocabulary)
    if any(phases_differ(baseline.trials(case), variant.trials(case)) for case in cases):
        message = (
            f"{variant.label} against {baseline.label}: one prefills some requests while it decodes others, so their "
            "prefill and decode speeds mean different things. Only their overall speed is compared."
        )
        figures["warnings"].append(Warning(code="phases_differ", message=message))


def _comparison(
    baseline: VariantResults, variant: VariantResults, case: Case, metric: str, speedup: Speedup, margin: float
) -> Comparison:
    verdict = speedup.verdict(margin)
    return Comparison(
        baseline=baseline.label,
        variant=variant.label,
        case=case.sizes(),
        metric=metric,
        speedup=speedup.overall.figure(),
        verdict=verdict,
        more_trials=speedup.more_trials(margin) if verdict == "unclear" else None,
    )


def _memory_ratio(baseline: VariantResults, variant: VariantResults, case: Case) -> float | None:
    """The variant's peak memory over the baseline's, unless they are of two kinds, such as a GPU's and a process's."""
    before, after = (values("peak_memory_bytes", one.trials(case)) for one in (baseline, variant))
    is_one_kind = baseline.loaded.memory_kind == variant.loaded.memory_kind
    return median(after) / median(before) if is_one_kind and after and before and median(before) else None


def _output_warnings(
    baseline: VariantResults,
    variant: VariantResults,
    marks: outputs.Fingerprints,
    repeatable: bool,
    one_vocabulary: bool,
) -> list[Warning]:
    both = f"{variant.label} against {baseline.label}"
    command = COMMANDS[baseline.run.experiment.command]
    if not (one_vocabulary and outputs.same_prompts(marks)):
        if command.measures_a_server:  # there they differ on purpose, to defeat caches
            return []
        message = f"{both}: their prompts were not the same tokens, so the work differs and outputs are not compared."
        return [Warning(code="work_differs", message=message)]
    difference = outputs.describe_difference(marks, command.output_unit) if repeatable else None
    if difference and command.output_unit == "id":
        difference = "the same text gave different ids. Where their number differs too, MB a second is compared."
    return [Warning(code="outputs_differ", message=f"{both}: {difference}")] if difference else []
