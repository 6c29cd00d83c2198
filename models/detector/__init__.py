"""D-FINE-S, trained the DEIM way: the model, its criterion, its EMA and the training step."""
