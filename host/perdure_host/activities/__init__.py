"""Runs activities in worker processes. Nothing here knows of agents or oplogs."""
