"""Joining hosts into a pipeline, planning the split, and noticing a loss."""
