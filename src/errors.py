"""The one error that users are meant to see, and the phrases that messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the way out."""


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """A sentence with the nearest name, led by a space; empty when nothing is near."""
    nearest = get_close_matches(typed, list(names), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Iterable[object], limit: int = 8) -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def plural(count: int, one: str, many: str = "") -> str:
    """The count with its noun, as in "1 file" and "1,200 files". `many` is for nouns that take more than an s."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def first_line(error: BaseException) -> str:
    """What another library's error says, without its advice to programmers."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextmanager
def needing(package: str, extra: str) -> Iterator[None]:
    """Around the import of a package that only an extra installs."""
    try:
        yield
    except ImportError:
        raise UserError(f"This needs {package}. Run `pip install {package}`, or install fieldmark[{extra}].") from None
