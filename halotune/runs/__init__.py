"""A run's identity, life cycle and history."""
