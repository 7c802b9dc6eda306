"""Parking difficulty, after "Hard to Park?" (Arora et al., KDD 2019)."""
