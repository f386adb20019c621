"""Evaluating a circuit: one plan and one set of formulas, and a kernel for each machine."""
