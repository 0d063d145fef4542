"""Pure functions of an oplog: an agent's status, the replay position and retry delays. No I/O and no clock."""
