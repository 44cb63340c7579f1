"""Tests, intervals and margins."""
