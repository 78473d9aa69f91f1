"""podlink.torch.DataLoader. Only podlink.torch imports this package, which needs torch."""
