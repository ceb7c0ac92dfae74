"""Fine-tuning with Optax."""
