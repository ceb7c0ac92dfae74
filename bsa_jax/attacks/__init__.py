"""The search methods, and the scheduler, constraints and verifier that they share."""
