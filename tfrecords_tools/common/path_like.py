"""Results that can be passed on wherever a path is expected."""

from tfrecords_tools.common.errors import InputError


class PathLikeResult:
    path: str
    """Empty if the result was not written."""

    def __fspath__(self) -> str:
        if not self.path:
            raise InputError("This result was not written to a file. Pass out= to the call that returns it.")
        return self.path

    @property
    def prefix(self) -> str:
        """For the first line of its summary."""
        return f"{self.path}: " if self.path else ""
