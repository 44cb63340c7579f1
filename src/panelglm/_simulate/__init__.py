"""Responses drawn from a fit, or from parameters that the user gives."""
