"""One LightningModule for each algorithm."""
