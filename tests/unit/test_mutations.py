"""The mutations that `make soak` tries still fit the host's source."""

import ast

from support.mutations import MUTATIONS, apply_mutation


def test_each_mutation_applies_and_leaves_valid_python():
    for mutation in MUTATIONS:
        ast.parse(apply_mutation(mutation))
