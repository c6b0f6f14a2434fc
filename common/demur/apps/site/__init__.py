"""The site's pages: the worklist, the status and the monitor. The service behind them is `demur.site`."""
