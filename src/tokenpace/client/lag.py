"""Records how far a client fell behind during a job."""

from array import array
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from statistics import fmean

from tokenpace.records import Readings


class Lag:
    """The delays that the client itself added to a job, and how busy it was."""

    def __init__(self) -> None:
        self.cores = 0.0  # the share of a core that the client used
        self.waits = array("d")  # how long a closed loop's users waited for the client to send each request
        self.backoff_s = 0.0  # how long all users together waited because the server had refused a request
        self.gave_up = False  # The job ended early, because the server refused every request.
        self._late_timers = Counter[int]()  # They are counted by whole microseconds, since a day has 17 million.

    def add_timer(self, seconds_late: float) -> None:
        """Note how late a timer fired. A token that arrived at that moment would have been stamped as late."""
        self._late_timers[max(0, round(1e6 * seconds_late))] += 1

    def readings(self) -> Readings:
        lags, counts = zip(*sorted(self._late_timers.items()) or [(0, 1)], strict=True)
        mean, p99 = fmean(lags, counts), lags[bisect_right(list(accumulate(counts)), int(0.99 * sum(counts)))]
        readings = {"client_lag_mean_s": mean / 1e6, "client_lag_p99_s": p99 / 1e6, "client_cores": self.cores}
        if self.waits:
            readings |= {"client_wait_mean_s": fmean(self.waits), "client_wait_longest_s": max(self.waits)}
        if self.backoff_s:
            readings["backoff_s"] = self.backoff_s
        return readings | ({"gave_up": 1} if self.gave_up else {})
