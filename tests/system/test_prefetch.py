import threading
import warnings

import pytest

from demur.imaging.dicom_header import discreetly
from demur.system.machine import prefetch


def test_results_come_in_order_and_no_further_ahead_than_asked():
    taken = []
    results = prefetch(lambda n: n * n, (taken.append(n) or n for n in range(100)), depth=3)
    assert next(results) == 0 and len(taken) == 4
    assert list(results) == [n * n for n in range(1, 100)]


def test_an_error_comes_in_its_items_turn():
    results = prefetch(lambda n: 6 // n, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_reading_thread_is_silent_while_the_others_still_warn():
    def warn(text):
        warnings.warn(text, stacklevel=1)

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with discreetly():
            warn("a patient's name")
            other = threading.Thread(target=warn, args=["from another thread"])
            other.start()
            other.join()
        warn("afterwards")
    assert [str(each.message) for each in heard] == ["from another thread", "afterwards"]
