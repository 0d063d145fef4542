"""Calls between agents, and the futures and promises that hold their results."""
