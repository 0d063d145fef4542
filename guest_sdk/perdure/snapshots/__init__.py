"""Saves and loads an agent, in the mode that its class selects: typed, bytes or multipart.

A save leaves the live agent as it was, because replay does not repeat it. A load validates the whole
payload before any code of the app runs, and yields an instance only if every step succeeds.
"""
