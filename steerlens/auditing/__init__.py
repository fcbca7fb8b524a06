"""From pairs to a verdict and one page, through the public functions alone."""
