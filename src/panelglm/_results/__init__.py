"""What a fit knows of itself: its estimates, predictions, residuals and null model."""
