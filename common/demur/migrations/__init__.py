"""Upgrades what an earlier release stored, as it is loaded. No other module knows that there was one."""
