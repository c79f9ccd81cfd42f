"""What a run tells the person who waits for it."""

from tokenpace.records import Notice


class Display:
    """Receives a run's progress, and shows none of it. `StderrDisplay` is the subclass that does."""

    def stage(self, text: str) -> None:
        """A new stage has begun, such as a model's loading or a case."""

    def detail(self, text: str) -> None:
        """Progress within the stage. May be called very often."""

    def warn(self, notice: Notice) -> None:
        """Something worth stopping a long run for. The summary will repeat it."""

    def log(self, text: str) -> None:
        """A line that a library printed. Called from another thread."""

    def close(self) -> None:
        """The run has ended."""
