"""The one pipeline from data to estimates, for any family, kind of effects and kind of data."""
