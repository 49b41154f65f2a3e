"""Fine-tuning from scores alone: a provider searches, and a data holder answers."""
