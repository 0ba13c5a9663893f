"""The serving set: the engines that a router should use. Only feeds import it."""
