"""The machinery under `Lab`: records, workers, locks, verification, estimates and the runner."""
