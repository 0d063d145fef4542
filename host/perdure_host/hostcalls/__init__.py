"""The path of every host call: its classification, and its recording or replay. The handlers are in `capabilities`."""
