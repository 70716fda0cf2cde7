"""`UserError`, the only error that users are meant to see, and helpers for wording messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the way out."""


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest name, or "" if no name is close."""
    nearest = get_close_matches(typed, list(names), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def plural(count: int, one: str, many: str = "") -> str:
    """Format a count with its noun, as in "1 file" and "1,200 files". `many` gives an irregular plural."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, leaving out its advice to programmers."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextmanager
def needing(package: str, extra: str) -> Iterator[None]:
    """Turn a failed import of an optional package into a `UserError` that says how to install it."""
    try:
        yield
    except ImportError:
        raise UserError(f"This needs {package}. Run `pip install {package}`, or install fieldmark[{extra}].") from None
