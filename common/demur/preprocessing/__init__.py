"""From a picture to the frames that a network sees: locate each region, judge its quality, and cut it out."""
