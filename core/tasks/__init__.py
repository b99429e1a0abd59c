"""What a run optimizes: losses, metrics, updates, phases and schedules."""
