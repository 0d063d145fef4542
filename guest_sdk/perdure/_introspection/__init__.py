"""Reads Python objects, code and interpreter memory. These modules make no host calls."""
