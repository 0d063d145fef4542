"""The conformance suite: black-box cases that each name their rule, and the harness that runs them."""
