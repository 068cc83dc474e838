"""PyTorch programs as Tremula graphs: capture, and the back end of `torch.compile`."""
