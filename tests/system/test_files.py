import csv
import io

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from demur.system.files import csv_text, restore_text

CELLS = st.text("=+-@\t\r\n\"',a1. ", min_size=1, max_size=6)


def test_a_carriage_return_stays_inside_one_quoted_cell():
    assert csv_text(pd.DataFrame({"patient": ["a\r=1+1"], "kl": [2]})) == 'patient,kl\n"a\r=1+1",2\n'


def test_formulas_are_defused_in_titles_and_in_columns_with_gaps_but_numbers_are_left():
    table = pd.DataFrame({"=A1": ["=1+1", None, "-2.5"], "n": [1, -2, 3]})
    assert csv_text(table) == "'=A1,n\n'=1+1,1\n,-2\n-2.5,3\n"


@given(st.lists(CELLS, min_size=1, max_size=4))
def test_any_text_comes_back_whole_and_starts_no_formula(cells):
    _, *rows = csv.reader(io.StringIO(csv_text(pd.DataFrame({"a": cells, "b": 0})), newline=""))
    assert [restore_text(row[0]) for row in rows] == cells
    assert not any(row[0].startswith(("=", "+", "@", "\t", "\r")) for row in rows)
