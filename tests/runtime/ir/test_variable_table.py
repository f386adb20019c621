"""The one numbering of variables, leaves, columns and SAT literals."""

import numpy as np

import kcompile

DECLARED = """
given g: {no, yes}
output a: bool
output r: real
output c: 0..2
rule likely weight 1: a or c == 1 or g == yes
"""


def test_outputs_come_before_givens_and_indicators_and_reals_have_no_place():
    table = kcompile.compile_text(DECLARED).compiled.table
    assert [variable.name for variable in table.declared] == ["a", "c", "g"]
    assert table.sizes.tolist() == [2, 3, 2, 2]
    assert table.first_leaves.tolist() == [0, 2, 5, 7]
    assert table.column_variables.tolist() == [0, 1, 1, 1, 2, 2, 3]
    assert table.column_values.tolist() == [1, 0, 1, 2, 0, 1, 1]


def test_a_bool_is_one_sat_variable_and_a_choice_of_two_values_is_two():
    table = kcompile.compile_text(DECLARED).compiled.table
    assert table.leaf_literals.tolist() == [-1, 1, 2, 3, 4, 5, 6, -7, 7]
    assert table.literals(np.array([0, -1, 1])) == [-1, 6]
