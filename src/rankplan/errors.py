"""The one exception that bad input raises."""


class InputError(Exception):
    """Input that cannot be used. The message names the file, the place in it, and the remedy."""

    def __init__(
        self,
        problem: str,
        *,
        file: str | None = None,
        place: str | None = None,
        remedy: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.file = file
        self.place = place
        self.remedy = remedy

    def __str__(self) -> str:
        located = ": ".join(part for part in (self.file, self.place, self.problem) if part)
        return f"{located.rstrip('.')}. {self.remedy}" if self.remedy else located

    def within(self, *, file: str | None = None, place: str | None = None) -> "InputError":
        """This error with the location that only the caller knows. A known file is final."""
        if self.file:
            return self
        return InputError(self.problem, file=file, place=self.place or place, remedy=self.remedy)
