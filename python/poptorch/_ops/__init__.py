"""The ops and scopes that PopTorch adds to PyTorch."""
