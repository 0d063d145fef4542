"""Custom durable operations and sagas."""
