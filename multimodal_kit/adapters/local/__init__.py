"""Models and engines that run on this machine. Each loads on first use."""
