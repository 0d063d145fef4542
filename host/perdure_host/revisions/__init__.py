"""Deployed code: the stored revisions, and their compiled components."""
