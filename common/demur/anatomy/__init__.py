"""What to read on a picture: each anatomy's locator, quality gate and framing."""
