"""Fits W2T's readout. Every fit is convex and takes seconds."""
