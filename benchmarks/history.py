"""How often `tokenpace history` raises a false alarm, and how often it places a real change.

Targets: a flat history of 50 runs shows a change at most once in 20, and a change of three times the drift is placed
within one run.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from series import NOISES, false_alarms, well_placed


def main() -> None:
    print("| noise | false alarms: 1 figure | 4 figures | placed: 1 figure | 1 of 4 figures |")
    for noise in NOISES:
        alarms = (false_alarms(noise, figures, histories=300) for figures in (1, 4))
        placed = (well_placed(noise, figures, histories=100) for figures in (1, 4))
        cells = [*(f"{share:.1%}" for share in alarms), *(f"{share:.0%}" for share in placed)]
        print(f"| {noise.__name__} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
