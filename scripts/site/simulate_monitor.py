"""How soon the monitor's alarm comes, by simulation:  python scripts/site/simulate_monitor.py"""

import argparse

import numpy as np

from demur.report.names import markdown
from demur.uncertainty.monitor import Cusum

LONGEST = 20_000


def audits_to_alarm(cusum: Cusum, error: float, runs: int, rng: np.random.Generator) -> np.ndarray:
    """For each run of independent audits; infinite where there was no alarm in `LONGEST`."""
    length = LONGEST if error <= cusum.limit else 2000
    found = []
    for _ in range(runs):
        alarm = cusum.alarm(cusum.sums(rng.random(length) < error))
        found.append(alarm[1] + 1 if alarm else np.inf)
    return np.sort(found)


def median_text(ordered: np.ndarray) -> str:
    """With the 95% interval that the order statistics give."""
    middle, reach = len(ordered) // 2, round(0.98 * np.sqrt(len(ordered)))
    value, low, high = ordered[[middle, middle - reach, middle + reach]]
    return f"over {LONGEST:,}" if np.isinf(high) else f"{value:,.0f} ({low:,.0f} to {high:,.0f})"


def spacing_text(audits: np.ndarray) -> str:
    """All audits over all alarms, with the interval of a Poisson count."""
    alarms = np.isfinite(audits).sum()
    spacing, margin = np.minimum(audits, LONGEST).sum() / alarms, 1.96 / np.sqrt(alarms)
    return f"{spacing:,.0f} ({spacing * (1 - margin):,.0f} to {spacing * (1 + margin):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    rows = [[f"{e:.0%}", median_text(audits_to_alarm(Cusum(0.1), e, runs, rng))] for e in (0.06, 0.1, 0.15, 0.2, 0.35)]
    print(markdown(["true error, at a limit of 10%", "median audits to an alarm"], rows))
    rows = [
        [f"{cusum.limit:.0%}", f"{cusum.threshold:.1f}", spacing_text(audits_to_alarm(cusum, cusum.limit, runs, rng))]
        for cusum in map(Cusum, (0.05, 0.1, 0.2))
    ]
    print(markdown(["limit", "alarm at a sum of", "audits between false alarms, at the limit"], rows))


if __name__ == "__main__":
    main()
