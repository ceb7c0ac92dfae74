"""What is attacked: scores for texts, and gradients where there are any."""
