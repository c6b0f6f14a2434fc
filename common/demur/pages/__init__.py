"""What the pages of `serve`, `label` and a site share: their guard, their scripts, and what those are given."""
