"""What users do with a profile: make, change, fit, check and run it."""
