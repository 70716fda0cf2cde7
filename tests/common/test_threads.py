import threading

import pytest

from fieldmark.common.machine import in_order


def test_items_are_worked_on_together_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)

    def square(number):
        together.wait()
        return number**2

    assert list(in_order(square, range(6), 3)) == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("threads", [1, 3])
def test_no_more_items_are_taken_than_there_are_threads(threads):
    items = iter(range(100))
    assert next(in_order(str, items, threads)) == "0"
    assert next(items) == threads
