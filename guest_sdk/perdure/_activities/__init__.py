"""Activities: functions that the host runs on native CPython."""
