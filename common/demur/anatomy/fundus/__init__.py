"""The retina on colour fundus photographs."""
