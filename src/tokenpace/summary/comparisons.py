"""Each variant against its baseline, case by case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from tokenpace.records import Case, Trial
from tokenpace.stats.samples import Samples
from tokenpace.stats.speedups import LogSpeeds, Speedup
from tokenpace.summary import outputs, sentences, serving
from tokenpace.summary.schema import Comparison, Figures, Finding, Warning


@dataclass(frozen=True)
class VariantResults:
    """One variant of one run, and its name in the summary."""

    samples: Samples
    variant: str
    label: str

    def trials(self, case: Case) -> list[Trial]:
        return self.samples.run.trials(self.variant, case)

    def is_fine(self, case: Case) -> bool:
        run = self.samples.run
        has_failed = run.failure(self.variant, case) or serving.excess_failures(run, self.variant, case)
        return bool(self.trials(case)) and not has_failed


# Given the baseline's speeds, the variant's, and whether they ran apart in time.
Estimator = Callable[[LogSpeeds, LogSpeeds, bool], Speedup | None]


def add_comparisons(
    figures: Figures,
    baseline: VariantResults,
    variant: VariantResults,
    cases: Sequence[Case],
    estimate: Estimator,
    margin: float,
) -> None:
    sides, all_marks = (baseline, variant), outputs.Fingerprints()
    cases = [case for case in cases if all(side.is_fine(case) for side in sides)]
    repeatable = bool(cases) and all(outputs.is_repeatable(s.samples.run.loaded[s.variant].settings) for s in sides)
    vocabularies = {side.samples.run.loaded[side.variant].vocabulary for side in sides if cases} - {None}
    for case in cases:
        alone = any(trial.alone for trial in variant.trials(case))
        found = []
        for metric in _judged(baseline, variant, case):
            before, after = (side.samples.log_speeds(side.variant, case, metric) for side in sides)
            if speedup := estimate(before, after, alone):
                verdict = speedup.verdict(margin)
                found.append(
                    Comparison(
                        baseline=baseline.label,
                        variant=variant.label,
                        case=case.sizes(),
                        metric=metric,
                        speedup=speedup.overall.figure(),
                        verdict=verdict,
                        more_trials=speedup.more_trials(margin) if verdict == "unclear" else None,
                    )
                )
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
                outputs=outputs.agreement(marks) if repeatable and len(vocabularies) < 2 else None,
                text=sentences.finding(found, memory),
            )
        )
    figures["warnings"] += _output_warnings(baseline, variant, all_marks, repeatable, len(vocabularies) < 2)


def _judged(baseline: VariantResults, variant: VariantResults, case: Case) -> tuple[str, ...]:
    """A tokenizer that cuts the same text into more tokens is not faster for it."""
    judged = baseline.samples.metrics.judged
    before, after = ([trace.prompt_tokens for trace in side.trials(case)[0].traces] for side in (baseline, variant))
    return ("tokenize_mb_per_s",) if "tokenize_tps" in judged and before != after else judged


def _memory_ratio(baseline: VariantResults, variant: VariantResults, case: Case) -> float | None:
    """None for two kinds of memory, such as a GPU allocator's and a process's."""
    kinds = {side.samples.run.loaded[side.variant].memory_kind for side in (baseline, variant)}
    before, after = (side.samples.values(side.variant, case, "peak_memory_bytes") for side in (baseline, variant))
    return median(after) / median(before) if len(kinds) == 1 and after and before and median(before) else None


def _output_warnings(
    baseline: VariantResults,
    variant: VariantResults,
    marks: outputs.Fingerprints,
    repeatable: bool,
    one_vocabulary: bool,
) -> list[Warning]:
    both = f"{variant.label} against {baseline.label}"
    is_load = baseline.samples.run.header.command == "load"
    if not (one_vocabulary and outputs.same_prompts(marks)):
        if is_load:  # there they differ on purpose, to defeat caches
            return []
        message = f"{both}: their prompts were not the same tokens, so the work differs and outputs are not compared."
        return [Warning(code="work_differs", message=message)]
    difference = outputs.describe_difference(marks, "word" if is_load else "token") if repeatable else None
    if difference and baseline.samples.run.header.command == "tokenize":
        difference = "the same text gave different ids. Where their number differs too, MB a second is compared."
    return [Warning(code="outputs_differ", message=f"{both}: {difference}")] if difference else []
