"""Merges the core modules of a component into one, before it is compiled.

A build links its libraries dynamically, so each instance would resolve thousands of imports and fill a table of
thousands of functions. Wasmtime initializes the table of a single module lazily, and calls within it directly. No
address in the guest's memory changes, so the merged component computes what the original does.
"""
