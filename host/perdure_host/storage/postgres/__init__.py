"""The store in a PostgreSQL database, which many hosts may share."""
